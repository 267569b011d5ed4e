"""Reads a lazily loaded model's weights in slices, packing or quantising each module as it goes, so
that there is never a second copy of the whole model."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from ...contracts.backend import Sliced
from ...kernels import packing
from ...kernels.fusion import family
from ...kernels.layers import PackedExperts, PackedLinear
from ..streams import clear_cache
from .bits import bits_for

# In bytes and not in time, so that every rank cuts the same slices.
_SLICE_BYTES = 16 << 20
_SMALL_ELEMENTS = 1 << 20
# Their attention scores are not scaled down, so activations in bfloat16 move a log probability by 0.2.
_AMPLIFY_ROUNDING = ("gemma4", "gemma4_text")

Place = tuple[Any, Any, str]  # a container, a key in it, and the path from the model


def materialise(model: nn.Module, language_model: nn.Module, bits: int, *, native: bool) -> Sliced[None]:
    """With `bits`, quantises the language model. An image encoder stays as it is: it is bound by
    arithmetic, and loses more."""
    read = 0
    for size in _convert_modules(model, language_model, bits, native):
        read += size
        if read >= _SLICE_BYTES:
            read = 0
            clear_cache()
            yield
    for container, key, _ in list(_walk(model, "", mx.array)):
        array = container[key]
        # Activations are float32 on the kernels, and some models take their dtype from a norm's.
        if native and mx.issubdtype(array.dtype, mx.floating) and array.size <= _SMALL_ELEMENTS:
            container[key] = array.astype(mx.float32)
        mx.eval(container[key])
        read += array.nbytes
        if read >= _SLICE_BYTES:
            read = 0
            yield


def weight_bytes(model: nn.Module) -> int:
    packed = [module for module in model.modules() if isinstance(module, PackedLinear | PackedExperts)]
    sizes = {id(getattr(module, "matrix", module)): module.nbytes for module in packed}
    arrays = {id(array): array.nbytes for _, array in tree_flatten(model.parameters())}
    return sum(sizes.values()) + sum(arrays.values())


def discard(model: nn.Module) -> None:
    """Free the weights now, even if a cycle or a traceback still holds the model."""
    for module in model.modules():
        module.clear()
        vars(module).pop("matrix", None)
        vars(module).pop("experts", None)


def _convert_modules(model: nn.Module, language_model: nn.Module, bits: int, native: bool) -> Iterator[int]:
    """Yields the bytes read as it goes."""
    if not native and not bits:
        return
    packer = packing.Packer(exact=family(language_model) in _AMPLIFY_ROUNDING) if native else None
    for places, width in _plan(model, language_model, bits):
        twin = None
        for container, key, _ in places:
            module = container[key]
            mx.eval(module.parameters())
            size = module.weight.nbytes
            yield size // 2
            if packer:
                twin = container[key] = packer.pack(module, width, twin)
            elif width:
                group = 32 if module.weight.shape[-1] % 64 else 64
                container[key] = module.to_quantized(group_size=group, bits=width)
                mx.eval(container[key].parameters())
            del module
            yield size // 2


def _plan(model: nn.Module, language_model: nn.Module, bits: int) -> list[tuple[list[Place], int]]:
    """The convertible modules, grouped if they share their weights, and the bits for each group."""
    language_parts = {id(module) for module in language_model.modules()}
    groups: dict[object, list[Place]] = defaultdict(list)
    widths: dict[object, int] = {}
    for container, key, path in _walk(model, "", nn.Module):
        module = container[key]
        if kind := packing.kind_of(module):
            shareable = kind in ("Linear", "Embedding") and "bias" not in module
            group = id(module.weight) if shareable else path
            groups[group].append((container, key, path))
            widths[group] = (
                bits_for(language_model, module, path, bits) if id(module) in language_parts else 0
            )
    return [(places, widths[group]) for group, places in groups.items()]


def _walk(container: Any, path: str, kind: type) -> Iterator[Place]:
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        here = f"{path}.{key}".lstrip(".")
        if isinstance(value, kind):
            yield container, key, here
        if isinstance(value, dict | list):
            yield from _walk(value, here, kind)
