"""From a step's rows to their logits: what every way offers, and the way of the model's own code."""

import copy
from collections.abc import Sequence
from typing import Any, Protocol

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from ..state.batch_views import Batch, leaves
from ..state.slots import Piece
from ..vision import encoder
from .network import Network


class Forward(Protocol):
    def new_cache(self) -> Any: ...

    def copy(self, cache: Any) -> Any: ...

    def drop(self, cache: Any, length: int, count: int) -> None:
        """Remove the last `count` of a cache's `length` positions."""

    def cache_bytes(self, cache: Any) -> int: ...

    def __call__(self, pieces: Sequence[Piece]) -> tuple[mx.array | None, Any]:
        """The wanted logits, in order, and whatever else must be evaluated with them."""


class GeneralForward:
    """The model's own code on its own caches. `batching` is ragged, decode or single."""

    def __init__(self, network: Network, batching: str) -> None:
        self._network, self._batching = network, batching
        self.windowed = False  # whether a batched pass has asked for a sliding window

    def new_cache(self) -> Any:
        return self._network.new_caches()

    def copy(self, cache: Any) -> Any:
        return copy.deepcopy(cache)  # arrays are shared until one side writes

    def drop(self, cache: Any, length: int, count: int) -> None:
        for layer in cache if count else ():
            layer.trim(count)

    def cache_bytes(self, cache: Any) -> int:
        return sum(array.nbytes for array in state_arrays(cache))

    def __call__(self, pieces: Sequence[Piece]) -> tuple[mx.array | None, Any]:
        """Prompt positions go first, in passes whose logits are never evaluated: that skips the
        vocabulary projection for them."""
        halves = [self._halve(piece) for piece in pieces]
        self._run([silent for silent, _ in halves if silent.end > silent.start])
        logits = self._run([tail for _, tail in halves if tail.wanted])
        states = [state_arrays(piece.slot.cache) for piece in pieces]
        return (mx.concatenate(logits) if len(logits) > 1 else logits[0]) if logits else None, states

    def _halve(self, piece: Piece) -> tuple[Piece, Piece]:
        cut = piece.end - piece.wanted
        if piece.wanted and self._network.whole_images and piece._replace(start=cut).has_image:
            cut = piece.start
        return piece._replace(end=cut, wanted=0), piece._replace(start=cut)

    def _run(self, pieces: list[Piece]) -> list[mx.array]:
        together = [piece for piece in pieces if self._joins_batch(piece)]
        batched = self._run_together(together) if together else None
        if batched is not None and len(together) == len(pieces):
            return [batched]
        results, row = [], 0
        for piece in pieces:
            if batched is not None and self._joins_batch(piece):
                results.append(batched[row : row + piece.wanted])
                row += piece.end - piece.start
            else:
                results.append(self._run_alone(piece)[piece.end - piece.start - piece.wanted :])
        return results

    def _joins_batch(self, piece: Piece) -> bool:
        has_state_and_one_token = piece.start > 0 and piece.end - piece.start == 1
        allowed = self._batching == "ragged" or (self._batching == "decode" and has_state_and_one_token)
        return allowed and not piece.has_image

    def _run_alone(self, piece: Piece) -> mx.array:
        network = self._network
        inputs = encoder.image_inputs(network, piece) if piece.has_image else {}
        if network.has_rope_index:
            inputs["position_ids"] = mx.array(encoder.rope_positions(network, piece))[:, None]
        return network(mx.array([piece.tokens]), piece.slot.cache, **inputs)[0]

    def _run_together(self, pieces: list[Piece]) -> mx.array:
        network, inputs = self._network, {}
        batch = Batch([piece.slot.cache for piece in pieces], [piece.end - piece.start for piece in pieces])
        if network.has_rope_index:
            positions = np.concatenate([encoder.rope_positions(network, piece) for piece in pieces], axis=1)
            inputs["position_ids"] = mx.array(positions)[..., None]
        logits = network(
            mx.array([token for piece in pieces for token in piece.tokens])[:, None], batch.views, **inputs
        )
        batch.finish()
        self.windowed |= batch.windowed
        return logits.squeeze(1)


def state_arrays(caches: list[Any]) -> list[mx.array]:
    """Read from the attributes: `state` makes slices in some caches, and fails in an empty one."""
    attributes = [vars(cache) for cache in leaves(caches) if cache is not None]
    return [value for _, value in tree_flatten(attributes) if isinstance(value, mx.array)]
