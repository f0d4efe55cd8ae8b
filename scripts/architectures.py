"""Writes the table of architectures in docs/models.md: `.venv/bin/python -m scripts.architectures`.

It asks what servers ask at their start, of each architecture's default config and its tiny one.
"""

import warnings
from contextlib import suppress
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from experts.models.blocks.anatomy import why_not_by_blocks
from experts.models.mixtures.loading import why_not_by_experts
from tests.models import tiny

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
START, END = "<!-- Written by scripts/architectures.py, up to the next comment. -->\n", "<!-- End. -->\n"
ROWS = {
    (True, True): "| yes | yes |",
    (True, False): "| yes | no |",
    (False, True): "| no | yes |",
    (False, False): "| no | no |",
}


def ways(model_type: str) -> tuple[bool, bool]:
    """Whether it is served by experts, and by blocks. Some default configs make no model."""
    by_experts = by_blocks = False
    for make in (transformers.AutoConfig.for_model, tiny.config):
        with suppress(Exception):  # a config's constructor may raise anything
            config = make(model_type)
            by_experts = by_experts or not why_not_by_experts(config)
            by_blocks = by_blocks or not why_not_by_blocks(config)
    return by_experts, by_blocks


def table() -> str:
    found = {model_type: ways(model_type) for model_type in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)}
    lines = [
        f"| by experts | by blocks | `model_type`, in transformers {transformers.__version__} |",
        "|---|---|---|",
    ]
    for both, cells in ROWS.items():
        lines.append(f"{cells} {', '.join(f'`{name}`' for name, own in found.items() if own == both)} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    before, _, rest = PAGE.read_text().partition(START)
    PAGE.write_text(f"{before}{START}\n{table()}\n{END}{rest.partition(END)[2]}")
