import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_char_lm_example_learns_through_a_kill_and_matches_the_local_run(tmp_path: Path) -> None:
    command = [sys.executable, str(EXAMPLES / "train_char_lm.py"), "--steps", "10"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    assert result.returncode == 0, result.stderr
    losses = [float(loss) for loss in re.findall(r"loss (\d\.\d+)", result.stdout)]
    assert len(losses) == 10
    assert losses[-1] < losses[0]
    assert "killing one replica" in result.stdout
    assert float(result.stdout.rpartition("largest difference from the local run's losses:")[2]) < 1e-9
