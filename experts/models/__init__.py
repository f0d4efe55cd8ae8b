"""Hugging Face checkpoints as remote experts. Needs the `llm` extra."""

from importlib.util import find_spec

from experts.errors import UsageError

if find_spec("transformers") is None:
    raise UsageError("Hugging Face models need transformers: install balanced-experts with its [llm] extra")
