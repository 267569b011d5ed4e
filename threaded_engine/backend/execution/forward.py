"""From a step's rows to their logits: what every way offers, and the way of the model's own code."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

import mlx.core as mx
import numpy as np

from ..state.batch_views import Batch
from ..state.layers import arrays_of
from ..state.slots import Piece, State
from ..state.stock import StockState
from ..vision import encoder
from .network import Network

# Up to this many unread tokens share the next pass: their logits cost less than a pass of their own.
_SHORT_REPLAY = 8


class Forward(Protocol):
    def new_cache(self) -> State: ...

    def __call__(self, pieces: Sequence[Piece]) -> tuple[mx.array | None, Any]:
        """The wanted logits, in order, and whatever else must be evaluated with them."""


class GeneralForward:
    """The model's own code on its own caches. `batching` is ragged, decode or single. A piece that
    ends beyond `horizon` runs alone."""

    def __init__(self, network: Network, batching: str, horizon: int = sys.maxsize) -> None:
        self._network, self._batching, self._horizon = network, batching, horizon
        self.windowed = False  # whether a batched pass has asked for a sliding window

    def new_cache(self) -> StockState:
        return StockState(self._network.new_caches())

    def __call__(self, pieces: Sequence[Piece]) -> tuple[mx.array | None, Any]:
        """Prompt positions go first, in passes whose logits are never evaluated: that skips the
        vocabulary projection for them."""
        halves = [self._halve(piece) for piece in pieces]
        self._run([silent for silent, _ in halves if silent.end > silent.start])
        tails = [tail for _, tail in halves if tail.wanted]
        for tail in tails:
            tail.slot.cache.protect(tail)
        logits = self._run(tails)
        states = [arrays_of(piece.slot.cache.layers) for piece in pieces]
        return (mx.concatenate(logits) if len(logits) > 1 else logits[0]) if logits else None, states

    def _halve(self, given: Piece) -> tuple[Piece, Piece]:
        piece = given.slot.cache.begin(given)
        cut = piece.end - piece.wanted
        short_replay = piece.start < given.start and cut - piece.start <= _SHORT_REPLAY
        splits_image = self._network.whole_images and piece._replace(start=cut).has_image
        if piece.wanted and (short_replay or splits_image):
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
        return allowed and piece.end <= self._horizon and not piece.has_image

    def _run_alone(self, piece: Piece) -> mx.array:
        network = self._network
        inputs = encoder.image_inputs(network, piece) if piece.has_image else {}
        if network.has_rope_index:
            inputs["position_ids"] = mx.array(encoder.rope_positions(network, piece))[:, None]
        return network(mx.array([piece.tokens]), piece.slot.cache.layers, **inputs)[0]

    def _run_together(self, pieces: list[Piece]) -> mx.array:
        network, inputs = self._network, {}
        batch = Batch(
            [piece.slot.cache.layers for piece in pieces], [piece.end - piece.start for piece in pieces]
        )
        if network.has_rope_index:
            positions = np.concatenate([encoder.rope_positions(network, piece) for piece in pieces], axis=1)
            inputs["position_ids"] = mx.array(positions)[..., None]
        logits = network(
            mx.array([token for piece in pieces for token in piece.tokens])[:, None], batch.views, **inputs
        )
        batch.finish()
        self.windowed |= batch.windowed
        return logits.squeeze(1)
