"""A matrix's weights before they are packed, as rows that any thread can read."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

FLOATS = {"F32": mx.float32, "F16": mx.float16, "BF16": mx.bfloat16}


class Coding(NamedTuple):
    format: str  # one of FLOATS, or Q8, Q4 or MXFP4
    group: int = 0  # how many weights share a scale

    @property
    def bits(self) -> int:
        return int(self.format.lstrip("BFMPQX"))

    def nbytes(self, weights: int) -> int:
        """Once packed."""
        line_bytes = 1 if self.format == "MXFP4" else 4
        return weights * self.bits // 8 + (self.group and weights // self.group * line_bytes)


class Codes(NamedTuple):
    codes: NDArray[Any]  # a byte each, or two to a byte with the first in its low half
    scales: NDArray[Any]
    offsets: NDArray[Any] | None = None  # MXFP4 has none, and its scales are exponents


# Gives the rows from `first` up to `end`. NumPy has no bfloat16, so uint16 stands for it.
Reader: TypeAlias = Callable[[int, int], Any]


class Table(NamedTuple):
    coding: Coding
    open: Callable[[], Reader]  # for the owner thread
    lazy: tuple[mx.array, ...] = ()  # what opening it evaluates, and holds in memory
    decodes: bool = False  # whether reading it is much more work than a copy


# The table of an array that can be read straight from a file.
Finder: TypeAlias = Callable[[mx.array], Table | None]


def row_count(shape: Sequence[int]) -> int:
    """The rows of stacked experts follow one another. A convolution has a row for each output."""
    return math.prod(shape[:2]) if len(shape) == 3 else shape[0]


def table_of(module: nn.Module, find: Finder = lambda _: None) -> Table:
    if "scales" not in module:
        return find(module.weight) or _in_memory(module.weight)
    if getattr(module, "mode", None) == "mxfp4":
        coding, arrays = Coding("MXFP4", module.group_size), [module.weight, module.scales]
    else:
        coding = Coding("Q8" if module.bits > 4 else "Q4", module.group_size)
        arrays = [_widened(module), module.scales, module.biases]
    parts = [find(array) or _in_memory(array) for array in arrays]

    def open_parts() -> Reader:
        readers = [part.open() for part in parts]
        return lambda first, end: Codes(*(read(first, end) for read in readers))

    return Table(coding, open_parts, tuple(array for part in parts for array in part.lazy))


def _in_memory(array: mx.array) -> Table:
    def open_array() -> Reader:
        rows = np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)
        rows = rows.reshape(row_count(rows.shape), -1)
        return lambda first, end: rows[first:end]

    name = next((name for name, dtype in FLOATS.items() if dtype == array.dtype), str(array.dtype))
    return Table(Coding(name), open_array, (array,))


def _widened(module: nn.Module) -> mx.array:
    """Codes of other widths fit into a byte unchanged."""
    if module.bits in (4, 8):
        return module.weight
    ones, zeros = mx.ones(module.scales.shape), mx.zeros(module.scales.shape)
    return mx.dequantize(module.weight, ones, zeros, module.group_size, module.bits).astype(mx.uint8)
