"""One sequence's state, in the caches that the model's own code uses."""

import copy
import dataclasses
import sys
from typing import Any, NamedTuple

from ...config.settings import Footprint
from .layers import arrays_of, kind_of, leaves
from .slots import Piece


class _Checkpoint(NamedTuple):
    """The state before a pass that has tentative tokens."""

    tokens: list[int]  # of the pass
    tentative: int
    copies: list[Any]  # of each leaf; None for those that can go back by themselves


class StockState:
    """See slots.State. If a layer cannot drop a rejected draft, all go back to before that pass, and
    its accepted tokens are read again with the next one, which costs no further pass over the weights."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers, self.length = layers, 0
        self.unread: list[int] = []  # the last tokens of `length`, which the layers have yet to see
        self._leaves = leaves(layers)
        self._checkpoint: _Checkpoint | None = None
        for leaf in self._leaves:
            kind_of(leaf).prepare(leaf)
        self.reach = min((kind_of(leaf).reach(leaf) for leaf in self._leaves), default=sys.maxsize)

    @property
    def earliest(self) -> int:
        if self._checkpoint:
            return self.length - self._checkpoint.tentative
        return self.length - min([self.length, *(kind_of(leaf).droppable(leaf) for leaf in self._leaves)])

    def copy(self) -> "StockState":
        return copy.deepcopy(self)  # arrays are shared until one side writes

    def truncate(self, length: int) -> None:
        count, self.length = self.length - length, length
        checkpoint, self._checkpoint = self._checkpoint, None
        if count and checkpoint:
            self._restore(checkpoint)
            self.unread = checkpoint.tokens[:-count]
        elif count:
            for leaf in self._leaves:
                kind_of(leaf).drop(leaf, count)

    def _restore(self, checkpoint: _Checkpoint) -> None:
        for leaf, saved in zip(self._leaves, checkpoint.copies, strict=True):
            if saved is None:
                kind_of(leaf).drop(leaf, len(checkpoint.tokens))
            else:
                leaf.__dict__ = vars(saved)

    def blocks(self) -> list[tuple[int, int]]:
        return [(id(array), array.nbytes) for array in arrays_of(self.layers)]

    def footprint(self) -> Footprint:
        return sum((kind_of(leaf).footprint(leaf) for leaf in self._leaves), Footprint(0, 0))

    def begin(self, piece: Piece) -> Piece:
        """Start a step. Returns the piece with the unread tokens in front."""
        unread, self.unread = self.unread, []
        self.length, self._checkpoint = piece.end, None
        if not unread:
            return piece
        row = dataclasses.replace(piece.row, start=piece.start - len(unread), tokens=unread + piece.tokens)
        return piece._replace(row=row, start=row.start)

    def protect(self, piece: Piece) -> None:
        """Call before the pass that holds a step's tentative tokens."""
        if piece.row.tentative and not self.reach:
            # A copy of a layer that keeps everything would make its next write copy it all.
            copies = [
                None if kind_of(leaf).reach(leaf) == sys.maxsize else copy.deepcopy(leaf)
                for leaf in self._leaves
            ]
            self._checkpoint = _Checkpoint(piece.tokens, piece.row.tentative, copies)
