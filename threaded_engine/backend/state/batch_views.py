"""A batch as throwaway views over each sequence's own stock caches.

The model sees one token per batch row, so its matrix products cover every token of every sequence
with no padding. Attention puts each sequence's tokens back together, and runs per sequence.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from .layers import class_name

# Evaluation starts every few layers, so the device works while Python builds the rest of the step.
_LAYERS_PER_LAUNCH = 4


class Unbatchable(Exception):
    """This kind of cache has no view."""


@dataclass
class RowMasks:
    masks: list[Any]


@dataclass
class RowArrays:
    """Keys or values, one array per sequence."""

    arrays: list[mx.array]
    view: "AttentionView"


class AttentionView:
    def __init__(self, batch: "Batch", caches: list[Any], launches: bool) -> None:
        self.batch, self.caches, self._launches = batch, caches, launches
        self.offset = batch.positions(tuple(cache.offset for cache in caches))

    def make_mask(self, length: int, return_array: bool = False, window_size: int | None = None) -> RowMasks:
        self.batch.windowed |= window_size is not None
        pairs = zip(self.caches, self.batch.lengths, strict=True)
        return RowMasks(
            [c.make_mask(n, return_array=return_array, window_size=window_size) for c, n in pairs]
        )

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[RowArrays, RowArrays]:
        if self._launches:
            mx.async_eval(keys, values)
        news = zip(self.caches, self.batch.split(keys), self.batch.split(values), strict=True)
        all_keys, all_values = zip(*(cache.update_and_fetch(k, v) for cache, k, v in news), strict=True)
        return RowArrays(list(all_keys), self), RowArrays(list(all_values), self)


class Batch:
    def __init__(self, caches: list[list[Any]], lengths: list[int]) -> None:
        self.lengths = lengths
        self.windowed = False  # whether the model asked for a sliding window
        self._cuts = list(itertools.accumulate(lengths))[:-1]
        self._positions: dict[tuple[int, ...], mx.array] = {}
        self._recurrent: list[tuple[Any, list[Any]]] = []
        self.views = [
            self._view(list(layer), index > 0 and index % _LAYERS_PER_LAUNCH == 0)
            for index, layer in enumerate(zip(*caches, strict=True))
        ]

    def _view(self, caches: list[Any], launches: bool) -> Any:
        first = caches[0]
        if class_name(first) in ("KVCache", "RotatingKVCache"):
            return AttentionView(self, caches, launches)
        if class_name(first) == "CacheList":
            layers = zip(*(cache.caches for cache in caches), strict=True)
            return type(first)(*(self._view(list(layer), launches) for layer in layers))
        if class_name(first) == "ArraysCache" and max(self.lengths) == 1:
            joined = type(first)(len(first.cache))
            for slot, states in enumerate(zip(*(cache.cache for cache in caches), strict=True)):
                joined[slot] = None if states[0] is None else mx.concatenate(list(states))
            self._recurrent.append((joined, caches))
            return joined
        raise Unbatchable(class_name(first))

    def finish(self) -> None:
        """Give each sequence its new recurrent state."""
        for joined, caches in self._recurrent:
            for row, cache in enumerate(caches):
                for slot, state in enumerate(joined.cache):
                    cache[slot] = None if state is None else mx.contiguous(state[row : row + 1])
        self.views, self._recurrent = [], []  # a cycle would keep the caches from being written in place

    def positions(self, offsets: tuple[int, ...]) -> mx.array:
        if offsets not in self._positions:
            runs = (
                range(offset, offset + length) for offset, length in zip(offsets, self.lengths, strict=True)
            )
            self._positions[offsets] = mx.array(list(itertools.chain(*runs)))
        return self._positions[offsets]

    def split(self, x: mx.array) -> list[mx.array]:
        """(tokens, heads, 1, dims) into one (1, heads, length, dims) per sequence."""
        if x.ndim != 4 or x.shape[0] != sum(self.lengths) or x.shape[2] != 1:
            raise Unbatchable(f"attention over the shape {x.shape}")
        return mx.split(x.swapaxes(0, 2), self._cuts, axis=2) if self._cuts else [x.swapaxes(0, 2)]


def attend_per_row(
    attend: Callable[..., mx.array],
    q: mx.array,
    k: RowArrays,
    v: RowArrays,
    mask: Any,
    ordered: bool,
    **options: Any,
) -> mx.array:
    """With `ordered`, tells `attend` where a ring buffer's oldest key is."""
    batch = k.view.batch
    if mask is None or isinstance(mask, str):
        mask = RowMasks(["causal" if length > 1 else None for length in batch.lengths])
    results = []
    for cache, *arrays, row_mask in zip(
        k.view.caches, batch.split(q), k.arrays, v.arrays, mask.masks, strict=True
    ):
        is_ring = ordered and row_mask is None and class_name(cache) == "RotatingKVCache" and not cache.keep
        results.append(
            attend(*arrays, mask=row_mask, **options, **({"oldest": cache._idx} if is_ring else {}))
        )
    return (mx.concatenate(results, axis=2) if len(results) > 1 else results[0]).swapaxes(0, 2)
