"""The names under which a model's blocks are served."""

import hashlib

from experts.models.storage.checkpoint import Checkpoint


def default_prefix(checkpoint: Checkpoint) -> str:
    """Names a model by the first row of each tensor in its last block, which almost any tuning changes."""
    config = checkpoint.config.get_text_config(decoder=True)
    last, digest = [str(config.num_hidden_layers - 1)], hashlib.sha256()
    keys = [
        key
        for key in checkpoint
        if key.endswith(".weight") and list(filter(str.isdigit, key.split("."))) == last
    ]
    for key in sorted(keys):
        digest.update(checkpoint.first_row(key).float().numpy().tobytes())
    if not keys:
        digest.update(checkpoint.fingerprint.encode())
    return f"{config.model_type}-{digest.hexdigest()[:8]}"


def ends_prefix(prefix: str) -> str:
    """Of the embedding, which is number 0, and the head, which is number 1."""
    return f"{prefix.removesuffix('.')}.ends."
