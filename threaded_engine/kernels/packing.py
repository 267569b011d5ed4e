"""Turns a model's modules into packed ones."""

from typing import Any

import mlx.core as mx
import mlx.nn as nn

from . import extension
from .layers import PackedEmbedding, PackedExperts, PackedLinear, PackedPatches, PackedSummedLinear

# By name, since mlx-lm and mlx-vlm each have their own, and a subclass may compute something else.
_KINDS = (
    "Linear",
    "Embedding",
    "SwitchLinear",
    "AllToShardedLinear",
    "ShardedToAllLinear",
    "Conv2d",
    "Conv3d",
)
_GROUPS = {"affine": (32, 64, 128), "mxfp4": (32,)}


def kind_of(module: nn.Module) -> str | None:
    """None if the kernels have no version of this module."""
    kind = type(module).__name__.removeprefix("Quantized")
    if kind not in _KINDS or "weight" not in module or not module.weight.size:
        return None
    if "scales" in module:
        return kind if module.group_size in _GROUPS.get(getattr(module, "mode", "affine"), ()) else None
    if kind.startswith("Conv"):
        axes = module.weight.ndim - 2
        plain = (
            _per_axis(module.padding, axes) == (0,) * axes and _per_axis(module.dilation, axes) == (1,) * axes
        )
        patches = _per_axis(module.stride, axes) == tuple(module.weight.shape[1:-1])
        return kind if plain and patches and getattr(module, "groups", 1) == 1 else None
    return kind


class Packer:
    """With `exact`, no product rounds its activations to bfloat16."""

    def __init__(self, *, exact: bool = False) -> None:
        self._arena, self._exact = extension().Arena(), exact

    def pack(self, module: nn.Module, bits: int, twin: nn.Module | None = None) -> nn.Module:
        """With `bits`, quantises on the way. A `twin` is a packed module with the very same weights."""
        kind, bias = kind_of(module), module.get("bias")
        if kind == "SwitchLinear":
            experts = range(len(module.weight))
            return PackedExperts(
                [self._matrix(module, bits, None if bias is None else bias[e], e) for e in experts]
            )
        if kind == "ShardedToAllLinear":
            return PackedSummedLinear(self._matrix(module, bits, None), module.group, bias)
        matrix = self._matrix(module, bits, bias) if twin is None else twin.matrix
        packed = PackedEmbedding(matrix) if kind == "Embedding" else PackedLinear(matrix)
        if kind in ("Conv2d", "Conv3d"):
            packed = PackedPatches(matrix, tuple(module.weight.shape[1:-1]))
        if bias is not None:
            packed.bias = bias  # the matrix adds its own copy; this is for models that read it
        return packed

    def _matrix(self, module: nn.Module, bits: int, bias: mx.array | None, expert: int | None = None) -> Any:
        def part(name: str) -> mx.array:
            array = module[name] if expert is None else module[name][expert]
            return array.reshape(len(array), -1)

        if getattr(module, "mode", None) == "mxfp4":
            matrix = self._arena.pack_mxfp4(part("weight"), part("scales"))
        elif "scales" in module:
            codes, width = _widen(part("weight"), module.bits, part("scales"), module.group_size)
            matrix = self._arena.pack_affine(codes, part("scales"), part("biases"), width, module.group_size)
        else:
            matrix = self._arena.pack(part("weight"), bits)
        if bias is not None:
            matrix.set_bias(bias.tolist())
        return matrix.exact() if self._exact else matrix


def _widen(codes: mx.array, bits: int, scales: mx.array, group: int) -> tuple[mx.array, int]:
    """Codes of other widths fit into 4 or 8 bits unchanged."""
    if bits in (4, 8):
        return codes, bits
    plain = mx.dequantize(codes, mx.ones(scales.shape), mx.zeros(scales.shape), group, bits).astype(mx.uint8)
    if bits < 4:
        plain = plain[:, ::2] | plain[:, 1::2] << 4
    return mx.contiguous(plain).view(mx.uint32), 4 if bits < 4 else 8


def _per_axis(value: Any, axes: int) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,) * axes
