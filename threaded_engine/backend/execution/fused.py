"""A whole step as one native operation."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx

from ...contracts.backend import Sliced
from ...kernels import extension
from ...kernels.fusion import fuse
from ..state.slots import Piece
from ..vision import encoder
from .network import Network
from .trial import Trial


class FusedForward:
    """Every token of the step in one native operation, on paged 16-bit KV."""

    def __init__(self, decoder: Any, embedding: Any) -> None:
        self.decoder, self._embedding = decoder, embedding

    def new_cache(self) -> Any:
        return self.decoder.new_cache()

    def __call__(self, pieces: Sequence[Piece]) -> tuple[mx.array | None, Any]:
        if any(piece.has_image for piece in pieces):
            embeddings = mx.concatenate(
                [encoder.splice(p, self._embedding(mx.array(p.tokens))) for p in pieces]
            )
        else:
            embeddings = self._embedding(mx.array([token for piece in pieces for token in piece.tokens]))
        caches, wanted = [piece.slot.cache for piece in pieces], [piece.wanted for piece in pieces]
        logits = extension().decode(
            self.decoder, embeddings, caches, [p.end - p.start for p in pieces], wanted
        )
        return logits if any(wanted) else None, logits


def try_fused(network: Network, trial: Trial, *, plain: bool) -> Sliced[FusedForward | None]:
    """None unless the native decoder gives the model's own logits. `plain`: every layer is attention
    over all that came before."""
    if not (
        network.native and plain and not network.whole_images and (parts := fuse(network.language_model))
    ):
        return None
    yield
    fused = FusedForward(*parts)
    slots = trial.start(fused)
    yield
    # It runs the same kernels in the same order, so any difference is a difference in the model.
    return fused if trial.agrees(fused, slots, 1e-6) else None
