"""A few tokens and the model's own logits for them, which a faster way to run it must also give."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx

from ...contracts.backend import Row, Sliced, TokenizedPrompt
from ...kernels import slicing
from ..state.slots import Piece, Slot
from .forward import Forward

logger = logging.getLogger("threaded_engine")


class Trial(NamedTuple):
    seen: list[list[int]]  # what each sequence has read
    following: list[list[int]]  # what it is given next
    expected: mx.array  # the logits after each of those
    slices: int = 1  # of a pass

    def answers(self, forward: Forward) -> Sliced[mx.array]:
        slots = [Slot(forward.new_cache()) for _ in self.seen]
        yield from feed_in_slices(forward, slots, self.seen, self.slices, wanted=False)
        return (yield from feed_in_slices(forward, slots, self.following, self.slices))

    def agrees(self, forward: Forward, slots: list[Slot], tolerance: float) -> Sliced[bool]:
        try:
            found = yield from feed_in_slices(forward, slots, self.following, self.slices)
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


def feed(
    forward: Forward,
    slots: list[Slot],
    runs: Sequence[list[int]],
    *,
    wanted: bool = True,
    prompt: TokenizedPrompt | None = None,
) -> mx.array:
    logits, rest = forward(_pieces(slots, runs, wanted, prompt))
    mx.eval(logits, rest)
    return logits


def feed_in_slices(
    forward: Forward, slots: list[Slot], runs: Sequence[list[int]], slices: int, *, wanted: bool = True
) -> Sliced[mx.array]:
    yield
    with slicing.recording() as milestones:
        logits, rest = forward(_pieces(slots, runs, wanted))
    for left in range(slices, 1, -1):
        yield
        mx.eval([milestones.popleft() for _ in range(len(milestones) // left)])
    yield
    mx.eval(logits, rest)
    return logits


def _pieces(
    slots: list[Slot], runs: Sequence[list[int]], wanted: bool, prompt: TokenizedPrompt | None = None
) -> list[Piece]:
    return [
        Piece.whole(slot, Row(0, slot.length, run, len(run) * wanted, prompt or TokenizedPrompt([])))
        for slot, run in zip(slots, runs, strict=True)
    ]
