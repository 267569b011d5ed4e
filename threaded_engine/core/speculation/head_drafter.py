"""Drafts with the model's own head for multi-token prediction."""

import logging
import time
from collections.abc import Mapping

from ...config.settings import Footprint
from ...contracts.backend import Checkpoint, Runner
from ..scheduling.sequence import Sequence
from .drafters import Offer
from .step_cost import StepCost

logger = logging.getLogger("threaded_engine")

_CHANCE = 0.7
# A head that is right at most once in this many drafts does not belong to its model.
_TRIAL_DRAFTS = 32


class HeadDrafter:
    """The head's state is part of each sequence's cache, so it is never behind. It draws with the request's
    own random numbers."""

    footprint = Footprint(0, 0)

    def __init__(self, runner: Runner, checkpoint: Checkpoint) -> None:
        self._runner, self._source = runner, checkpoint.head
        self._cost = StepCost()
        self._unjudged: dict[Sequence, tuple[int, int]] = {}  # a draft's position and its first token
        self._verdicts: list[bool] = []
        logger.info(
            "%s drafts with the MTP head of %s (%s batching)",
            checkpoint.name,
            checkpoint.head,
            runner.traits.batching,
        )

    def offer(self, sequence: Sequence, most: int) -> Offer | None:
        return Offer(most, _CHANCE)

    def pass_seconds(self, rows: int) -> float:
        return self._cost(rows)

    def draft(self, lengths: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        rows = [sequence.next_row(sequence.length, []) for sequence in lengths]
        began = time.perf_counter()
        drafts = dict(zip(lengths, self._runner.draft(rows, list(lengths.values())), strict=True))
        if passes := max(map(len, drafts.values()), default=0):
            tokens = sum(map(len, drafts.values()))
            self._cost.observe(round(tokens / passes), (time.perf_counter() - began) / passes)
        else:
            self._cost.fade()
        for sequence, draft in drafts.items():
            self._judge(sequence)
            if draft and len(self._verdicts) < _TRIAL_DRAFTS:
                self._unjudged[sequence] = sequence.length, draft[0]
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._judge(sequence)

    def _judge(self, sequence: Sequence) -> None:
        """A wrong head changes no token, so nothing else would tell."""
        position, token = self._unjudged.pop(sequence, (sequence.length, 0))
        if position < sequence.length and len(self._verdicts) < _TRIAL_DRAFTS:
            self._verdicts.append(sequence.tokens[position] == token)
            if len(self._verdicts) == _TRIAL_DRAFTS and sum(self._verdicts) <= 1:
                logger.warning(
                    "the MTP head of %s was right in %d of its first %d drafts, so it gains nothing: it may "
                    "belong to another model, or have been converted wrongly",
                    self._source,
                    sum(self._verdicts),
                    _TRIAL_DRAFTS,
                )
