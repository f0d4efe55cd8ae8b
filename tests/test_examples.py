import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file

from experts.models.mixtures.loading import CheckpointExperts
from experts.models.storage.checkpoint import Checkpoint
from tests.cli.processes import EXPERTS
from tests.helpers import swarm_in_this_process
from tests.models import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"


def run(folder, name, *arguments, **options):
    command = [sys.executable, str(EXAMPLES / name), *arguments]
    options["env"] = {**options.get("env", os.environ), "OMP_NUM_THREADS": "1"}  # other tests run beside it
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


def assert_learns(output, steps):
    losses = [float(loss) for loss in re.findall(r"loss (\d+\.\d+)", output)]
    assert len(losses) == steps
    assert sum(losses[-steps // 4 :]) < sum(losses[: (steps + 3) // 4])


def test_every_example_is_run():
    tests = Path(__file__).read_text()
    others = [path.name for path in EXAMPLES.glob("*.py") if f'tmp_path, "{path.name}"' not in tests]
    assert others == ["tools.py"]  # which needs a gateway
    assert "examples/tools.py" in Path(__file__).with_name("gateway").joinpath("test_clients.py").read_text()


def test_the_char_lm_example_learns_through_a_kill_and_matches_the_local_run(tmp_path):
    output = run(tmp_path, "train_char_lm.py", "--steps", "10")
    assert_learns(output, 10)
    assert "killing one replica" in output
    assert float(output.rpartition("largest difference from the local run's losses:")[2]) < 1e-9


def test_the_moe_lm_example_learns_through_a_kill(tmp_path):
    output = run(tmp_path, "train_moe_lm.py", "--steps", "10")
    assert_learns(output, 10)
    assert "killing a server" in output


def test_a_local_moe_moves_onto_servers_with_its_outputs_unchanged(tmp_path):
    assert float(run(tmp_path, "move_local_moe.py").rpartition(":")[2]) < 1e-5


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A tiny Granite with a tokenizer of characters, behind `experts serve --model`."""
    folder = tiny.save(tmp_path_factory.mktemp("granite"), "granitemoe", **tiny.MOE["granitemoe"])
    vocabulary = {chr(32 + code): code for code in range(95)} | {"<a>": 95, "<b>": 96}
    characters = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="?"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}>{% endfor %}"
    tokenizer.save_pretrained(folder)
    with subprocess.Popen([EXPERTS, "serve", "--model", folder], stdout=subprocess.PIPE, text=True) as server:
        try:
            yield folder, server.stdout.readline().removeprefix("ready peers=").strip(), tokenizer
        finally:
            server.terminate()


def test_the_chat_example_says_what_the_local_model_would(served, tmp_path):
    folder, peers, tokenizer = served
    output = run(
        tmp_path, "chat.py", "--model", folder, "--peers", peers, "--max-new-tokens", "8", input="Hi\n"
    )
    ids = tiny.load(folder).generate(**tokenizer("Hi>", return_tensors="pt"), max_new_tokens=8)
    assert output == tokenizer.decode(ids[0, 3:]) + "\n"


def test_the_lora_example_learns_and_saves_its_adapter(served, tmp_path):
    folder, peers, _ = served
    output = run(tmp_path, "finetune_lora.py", "--model", folder, "--peers", peers, "--steps", "40")
    before, after = map(float, output.split()[-2:])
    assert after < before
    saved = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    on_experts = [one for key, one in saved.items() if "experts" in key and "lora_B" in key]
    assert len(on_experts) == 2 * tiny.COMMON["num_hidden_layers"]
    assert all(one.any() for one in on_experts)  # they begin as zeros


def test_the_trainer_example_saves_what_its_local_twin_does(tmp_path):
    base = tiny.save_with_tokenizer(tmp_path / "base", "mixtral", **tiny.MOE["mixtral"])
    with swarm_in_this_process(dict(CheckpointExperts(Checkpoint(base), None)), train="sync") as swarm:
        environment = {**os.environ, "EXPERTS_PEERS": ",".join(swarm.peers)}
        run(tmp_path, "train_with_trainer.py", "--model", base, "--steps", "4", env=environment)
    source, twin = (EXAMPLES / "train_with_trainer.py").read_text(), {"__name__": "twin"}
    local_line, remote_line = re.findall(r"\bmodel = .*", source)
    exec(source.replace(remote_line, local_line), twin)
    twin["main"](base, 4, str(tmp_path / "local"), False)
    before, tuned, local = (tiny.load(tmp_path / name).state_dict() for name in ("base", "tuned", "local"))
    torch.testing.assert_close(tuned, local, atol=5e-6, rtol=0)
    assert min((tuned[key] - before[key]).abs().max() for key in before) > 5e-5
