"""A checkpoint as bytes. Every later release must read what this one writes.

Format 1 is safetensors. Weights are `model.KEY`, where `--weights` finds them, and other tensors `state.N`.
The metadata's `tree` nests them, and its `fingerprint` covers the tensors and all other metadata.
"""

import base64
import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgpack
import safetensors
import safetensors.torch
import torch

from experts.errors import ExpertsError, one_line
from experts.server import identity
from experts.server.training.base import State
from experts.wire.messages import Version, flatten, unflatten

FORMAT = 1  # raise it when an older release would misread the file


class Owner(NamedTuple):
    """Whose state a checkpoint holds."""

    uid: str
    identity: str
    optimizer: str


class CheckpointError(ExpertsError):
    """A checkpoint cannot be used or written. The file is as it was."""


def encode(owner: Owner, state: State) -> bytes:
    tree, leaves = flatten({**state, "version": list(state["version"])})
    keys = {id(value): f"model.{key}" for key, value in state["weights"].items()}
    tensors = {keys.get(id(leaf), f"state.{n}"): leaf.contiguous() for n, leaf in enumerate(leaves)}
    metadata = {
        **owner._asdict(),
        "experts_format": str(FORMAT),
        "step": str(state["version"].step),
        "leaves": json.dumps(list(tensors)),
        "tree": base64.b64encode(msgpack.packb(tree)).decode(),
    }
    return safetensors.torch.save(tensors, {**metadata, "fingerprint": _fingerprint(metadata, tensors)})


def read(path: Path) -> tuple[Owner, State]:
    """Raises CheckpointError for a damaged or newer file, and OSError for one that cannot be opened."""
    path.open("rb").close()  # safetensors reports every such failure as a missing file
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = dict(file.metadata())
            if (found := int(metadata["experts_format"])) > FORMAT:
                raise CheckpointError(
                    f"checkpoint {path} has format {found}, and this release reads up to {FORMAT}: "
                    "upgrade balanced-experts, or choose another --checkpoint-dir"
                )
            # Cloned, or the optimizer's state would stay mapped to the file.
            tensors = {name: file.get_tensor(name).clone() for name in json.loads(metadata["leaves"])}
        if metadata.pop("fingerprint") != _fingerprint(metadata, tensors):
            raise ValueError("it does not match its fingerprint")
        state = unflatten(msgpack.unpackb(base64.b64decode(metadata["tree"])), list(tensors.values()))
        owner = Owner(*(metadata[name] for name in Owner._fields))
        return owner, {**state, "version": Version.read(state["version"])}
    except (CheckpointError, MemoryError, OSError):
        raise
    except Exception as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
        raise CheckpointError(
            f"checkpoint {path} is damaged ({reason:.200}): put back a good copy, "
            "or move it away to go on without it"
        ) from None


def _fingerprint(metadata: Mapping[str, str], tensors: Mapping[str, torch.Tensor]) -> str:
    layout = [[str(tensor.dtype), list(tensor.shape)] for tensor in tensors.values()]
    return identity.checksum(tensors.values(), json.dumps([metadata, layout], sort_keys=True))
