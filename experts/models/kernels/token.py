"""One token through a Llama-like layer, in one call of token.c.

The weights push all else out of the processor's caches, so each torch call costs several times the usual.
Shapes: D features; L tokens; H heads of size E share G heads of keys and values.
"""

import ctypes
from typing import Any

import torch
from torch import Tensor

from experts.models.kernels import compiled
from experts.models.kernels.matrices import Addresses, Matrices, is_plain

# By name, since a trial would miss what only some inputs show, such as a cap.
_FAMILIES = ("Granite", "GraniteMoe", "Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")
LAYERS = frozenset(f"{family}DecoderLayer" for family in _FAMILIES)

_MATRICES = ("query", "key", "value", "output", "router", "gate", "up", "down")
_NORMS = ("input_norm", "mlp_norm", "query_norm", "key_norm")


class _Layer(ctypes.Structure):
    """As in token.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in (*_MATRICES, *_NORMS)),
        *((name, ctypes.c_int64) for name in ("head_size", "top_k", "among_chosen")),
        *((name, ctypes.c_double) for name in ("epsilon", "scale", "multiplier")),
    )


class TokenForward:
    """For one of `LAYERS` in bfloat16, on a token that attends to all before it.

    Raises ValueError unless the kernels can run the layer.
    """

    def __init__(self, layer: Any) -> None:
        attention, mlp = layer.self_attn, layer.mlp if hasattr(layer, "mlp") else layer.block_sparse_moe
        router = getattr(mlp, "router", getattr(mlp, "gate", None))
        modules = {name: attention._modules[f"{name[0]}_proj"] for name in _MATRICES[:4]}
        modules |= (
            {"router": router} if router else {name: mlp._modules[f"{name}_proj"] for name in _MATRICES[5:]}
        )
        self._matrices = {
            name: _matrices(one.weight, getattr(one, "bias", None)) for name, one in modules.items()
        }
        if router:
            self._matrices |= {
                "up": _matrices(mlp.experts.gate_up_proj),
                "down": _matrices(mlp.experts.down_proj),
            }
        found = (
            layer.input_layernorm,
            layer.post_attention_layernorm,
            *map(attention._modules.get, ("q_norm", "k_norm")),
        )
        norms = {name: one for name, one in zip(_NORMS, found, strict=True) if one}
        self._layer = _Layer(
            **{name: one.address for name, one in self._matrices.items()},
            **{name: one.weight.data_ptr() for name, one in norms.items()},
            head_size=attention.head_dim,
            top_k=router.top_k if router else 1,
            among_chosen=getattr(router, "norm_topk_prob", True),
            epsilon=layer.input_layernorm.variance_epsilon,
            scale=attention.scaling,
            multiplier=getattr(layer, "residual_multiplier", 1),
        )
        self.index: int = attention.layer_idx
        self._width, self._address = self._matrices["output"].rows, ctypes.addressof(self._layer)
        self.entry = torch.Size([self._matrices["key"].rows // attention.head_dim, attention.head_dim])
        self.addresses, self._kernels = Addresses(layer), compiled.library()
        if attention.config.hidden_act != "silu" or not self._fits(norms):
            raise ValueError("its activation or its shapes are not the usual ones")

    def __call__(self, x: Tensor, tables: Tensor, keys: Tensor, values: Tensor, slots: range) -> Tensor:
        """[1, 1, D] to [1, 1, D]. Its key and value go to the last of the `slots` in `keys` and `values`.

        Those are [L, G, E]. `tables` is [2, E] in float32: the cosines and the sines of its position.
        """
        if not (
            self._kernels
            and is_plain(x)
            and is_plain(keys)
            and is_plain(values)
            and x.numel() == self._width
            and tables.nbytes == 8 * self.entry[1]
            and keys.shape == values.shape
            and keys.shape[1:] == self.entry
            and 0 <= slots.start < slots.stop <= keys.shape[0]
        ):
            raise ValueError(
                f"{x.dtype} {list(x.shape)} and {slots} of {keys.dtype} {list(keys.shape)} do not fit"
            )
        y, skipped = torch.empty_like(x), 2 * slots.start * self.entry.numel()
        inputs = x.data_ptr(), tables.data_ptr(), keys.data_ptr() + skipped, values.data_ptr() + skipped
        if not self._kernels.run_token(
            self._address, *inputs, len(slots), y.data_ptr(), torch.get_num_threads()
        ):
            raise MemoryError
        return y

    def _fits(self, norms: dict[str, Any]) -> bool:
        """Whether token.c would stay within every tensor."""
        shapes = {name: (one.count, one.rows, one.columns) for name, one in self._matrices.items()}
        width, (groups, size), (experts, _, inner) = self._width, self.entry, shapes["down"]
        sharing = shapes["query"][1] // (groups * size)
        due = {
            "query": (1, sharing * groups * size, width),
            "key": (1, groups * size, width),
            "value": (1, groups * size, width),
            "output": (1, width, sharing * groups * size),
            "down": (experts, width, inner),
        }
        if "router" in shapes:
            due |= {"router": (1, experts, width), "up": (experts, 2 * inner, width)}
        else:
            due |= {"gate": (1, inner, width), "up": (1, inner, width)}
        return (
            shapes == due
            and not size % 8
            and 0 < self._layer.top_k <= experts
            and all(
                is_plain(one.weight)
                and one.weight.shape == (width if name in _NORMS[:2] else size,)
                and one.variance_epsilon == self._layer.epsilon
                for name, one in norms.items()
            )
        )


def _matrices(weight: Tensor, bias: Tensor | None = None) -> Matrices:
    if not (found := Matrices.of([weight], [bias])):
        raise ValueError(f"there is no kernel for a weight of shape {list(weight.shape)}")
    return found
