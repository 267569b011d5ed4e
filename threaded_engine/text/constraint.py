"""Says which tokens a choice may take next: for a grammar, a forced tool call or a thinking budget."""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..errors import EngineError
from .reply import Phase, Reply
from .tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass(frozen=True)
class CompiledConstraints:
    """A request's constraints, compiled. Markup is given as token ids."""

    tokenizer: Tokenizer
    response: "LLMatcher | None"
    call: "LLMatcher | None"
    call_required: bool
    call_start: list[int]
    call_end: list[int]
    think_start: list[int]  # empty unless the model is known to think
    think_end: list[int]
    thinking_budget: int | None


class Constraint:
    """One choice's way through the constraints. A grammar binds only after the thinking."""

    def __init__(self, constraints: CompiledConstraints, reply: Reply) -> None:
        self._constraints, self._reply = constraints, reply
        self._forced: deque[int] = deque()
        self._matcher: LLMatcher | None = None
        self._openers: dict[int, list[int]] = {}  # markup that may begin here, by its first token
        self._answering = False  # the response's grammar has taken a token
        self.complete = False  # nothing more may follow

    @property
    def retired(self) -> bool:
        """Whether it will never forbid a token again."""
        constraints = self._constraints
        thinking = self._reply.phase in (Phase.OPENING, Phase.THINKING)
        return not (self._forced or thinking or constraints.response or constraints.call)

    def allowed(self) -> bytes | None:
        """A bit per token, lowest first; None allows all. Call once before each token."""
        self._openers = {}
        if not self._forced and not self._matcher:
            self._decide()
        if self._forced:
            return _with_tokens(b"", [self._forced[0]])
        if self._matcher:
            mask = self._matcher.compute_bitmask()
            self._check(self._matcher)
            return _with_tokens(mask, list(self._openers))
        return _with_tokens(b"", list(self._openers)) if self._openers else None

    def _decide(self) -> None:
        constraints, reply = self._constraints, self._reply
        if reply.phase is Phase.THINKING:
            if (
                constraints.thinking_budget is not None
                and reply.reasoning_tokens >= constraints.thinking_budget
            ):
                self._forced.extend(constraints.think_end)
        elif reply.phase is Phase.CALL:
            if constraints.call:
                self._matcher = constraints.call.deep_copy()
                # The token that opened the call may have run on into its body.
                self._matcher.consume_tokens(constraints.tokenizer.encode_plain(reply.pending.lstrip()))
        elif constraints.call_required or (constraints.response and not reply.tool_calls):
            markup = [constraints.think_start] if reply.phase is Phase.OPENING else []
            self._openers = {tokens[0]: tokens for tokens in [*markup, constraints.call_start] if tokens}
            if constraints.response and not constraints.call_required:
                self._matcher = constraints.response.deep_copy()

    def advance(self, token: int) -> None:
        """Call after the reply has taken the token."""
        constraints = self._constraints
        if self._forced:
            self._forced.popleft()
        elif token in self._openers:
            self._forced.extend(self._openers[token][1:])
            self._matcher = None
        elif self._matcher:
            self._answering = self._reply.phase is not Phase.CALL
            self._matcher.consume_token(token)
            self._check(self._matcher)
            if self._matcher.is_stopped():
                self._matcher = None
                self._forced.extend([] if self._answering else constraints.call_end)
                self.complete = self._answering or not constraints.call_end
        if (
            self._reply.tool_calls
            and not self._forced
            and (constraints.call_required or constraints.response)
        ):
            self.complete = True

    @staticmethod
    def _check(matcher: "LLMatcher") -> None:
        if matcher.is_error():
            raise EngineError(f"the grammar cannot go on: {matcher.get_error().splitlines()[0][:300]}")


def _with_tokens(mask: bytes, tokens: list[int]) -> bytes:
    if not tokens:
        return mask
    bits = bytearray(mask.ljust(max(tokens) // 8 + 1, b"\0"))
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return bytes(bits)
