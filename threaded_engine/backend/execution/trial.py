"""A few tokens and the model's own logits for them, which a faster way to run it must also give."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from ...contracts.backend import Row, TokenizedPrompt
from ..state.slots import Piece, Slot
from .forward import Forward

logger = logging.getLogger("threaded_engine")


class Trial(NamedTuple):
    seen: list[list[int]]  # what each sequence has read
    following: list[list[int]]  # what it is given next
    expected: mx.array  # the logits after each of those

    def start(self, forward: Forward) -> list[Slot]:
        slots = [Slot(forward.new_cache()) for _ in self.seen]
        feed(forward, slots, self.seen, wanted=False)
        return slots

    def agrees(self, forward: Forward, slots: list[Slot], tolerance: float) -> bool:
        try:
            found = feed(forward, slots, self.following)
        except Exception as error:  # noqa: BLE001 - the model's code may fail in any way on a view
            logger.debug("this way of batching does not suit the model: %r", error)
            return False
        return close(found, self.expected, tolerance)


def close(found: mx.array, expected: mx.array, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    found = found.astype(mx.float32)
    error_norms = mx.linalg.norm(found - expected, axis=-1)
    return bool((error_norms <= tolerance * mx.linalg.norm(found, axis=-1)).all().item())


def feed(forward: Forward, slots: list[Slot], runs: Sequence[list[int]], *, wanted: bool = True) -> mx.array:
    rows = [
        Row(0, slot.length, run, len(run) * wanted, TokenizedPrompt([]))
        for slot, run in zip(slots, runs, strict=True)
    ]
    logits, rest = forward([Piece.whole(slot, row) for slot, row in zip(slots, rows, strict=True)])
    mx.eval(logits, rest)
    return logits
