"""Says which tokens a choice may take next: for a grammar, a forced tool call or a thinking budget."""

import functools
import operator
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import EngineError
from .grammars.matcher import Matcher
from .reply import Reply
from .transcript import Phase


@dataclass(frozen=True)
class CompiledConstraints:
    """A request's constraints, compiled. Its choices share them, and each works on copies."""

    answers: list[Matcher]  # if there are any, what follows the thinking is one of these; calls come last
    think_start: Matcher | None = None  # may come before those
    calls: Matcher | None = None  # binds the calls in an answer that is otherwise free
    think_end: Sequence[int] = ()
    thinking_budget: int | None = None

    @property
    def matchers(self) -> list[Matcher]:
        return [matcher for matcher in (*self.answers, self.think_start, self.calls) if matcher]


class Constraint:
    """One choice's way through the constraints. A grammar binds only after the thinking."""

    def __init__(self, constraints: CompiledConstraints, reply: Reply) -> None:
        self._constraints, self._reply = constraints, reply
        self._forced: deque[int] = deque()
        self._matchers: list[Matcher] = []  # the grammars that the text may still turn out to follow
        self._sections = 0  # of calls, that have been bound
        self.complete = False  # nothing more may follow

    @property
    def retired(self) -> bool:
        """Whether it will never forbid a token again."""
        thinking = self._reply.phase in (Phase.OPENING, Phase.THINKING)
        return not (self._forced or thinking or self._constraints.answers or self._constraints.calls)

    def allowed(self) -> bytes | None:
        """A bit per token, lowest first; None allows all. Call once before each token."""
        if not self._forced and not self._matchers:
            self._decide()
        if self._forced:
            bits = 1 << self._forced[0]
        elif self._matchers:
            bits = functools.reduce(operator.or_, (matcher.allowed() for matcher in self._matchers))
        else:
            return None
        if not bits:
            raise EngineError("the grammar cannot go on: the vocabulary has no token for what must follow")
        return bits.to_bytes((bits.bit_length() + 7) // 8, "little")

    def _decide(self) -> None:
        constraints, reply = self._constraints, self._reply
        if reply.phase is Phase.THINKING:
            budget = constraints.thinking_budget
            if budget is not None and reply.reasoning_tokens >= budget:
                self._forced.extend(constraints.think_end)
        elif constraints.answers:
            opener = constraints.think_start if reply.phase is Phase.OPENING else None
            self._matchers = [matcher.copy() for matcher in [opener, *constraints.answers] if matcher]
        elif constraints.calls and reply.phase is Phase.CALL and reply.sections > self._sections:
            self._sections, self._matchers = reply.sections, [constraints.calls.copy()]
            if not self._matchers[0].take_bytes(reply.section):
                raise EngineError(f"the model began a call that no tool allows: {reply.section[:100]!r}")

    def advance(self, token: int) -> None:
        """Call after the reply has taken the token."""
        if self._forced:
            self._forced.popleft()
        elif self._reply.phase is Phase.THINKING:
            self._matchers = []
        elif self._matchers:
            self._matchers = [matcher for matcher in self._matchers if matcher.take(token)]
            if not self._matchers:
                raise EngineError(f"the grammar cannot go on: it does not allow the token {token}")
            if self._reply.phase is Phase.CALL:  # a call with no marker may also be an answer in JSON
                del self._matchers[:-1]
            if any(matcher.stopped for matcher in self._matchers):
                self._matchers, self.complete = [], bool(self._constraints.answers)
