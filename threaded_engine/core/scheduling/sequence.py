"""An accepted request and its choices: their tokens, when they end, and what the host is told."""

import dataclasses
from functools import cached_property

import numpy as np

from ...contracts.backend import CacheId, Drawn, Row
from ...contracts.output import FinishReason, RequestOutput, RequestStreamState, TokenLogprob
from ...text.constraint import Constraint
from ...text.frontend import Prepared
from ...text.reply import Reply
from ..caching.prefix_cache import Keys
from .scheduler import Ticket

_CHOICE_STRIDE = 0x9E3779B97F4A7C15  # sets the choices' random streams far apart


class OpenRequest:
    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared
        self.cached_tokens: int | None = None  # known once its first choice starts
        self.sequences = [Sequence(self, index) for index in range(prepared.choices)]  # the unfinished

    @cached_property
    def keys(self) -> Keys:
        """The prompt for the prefix cache: an image's positions are named by its content."""
        keys = np.array(self.prepared.prompt.token_ids, np.int64)
        for start, end, image in self.prepared.prompt.images:
            keys[start:end] = -1 - int(image.key[:15], 16)
        return keys

    def end(self, reason: FinishReason, error: str | None = None) -> list[RequestOutput]:
        outputs = []
        for sequence in list(self.sequences):
            sequence.finish(reason, error)
            outputs.append(sequence.take_output())
        return outputs


class Sequence(Ticket):
    """One choice."""

    def __init__(self, request: OpenRequest, index: int) -> None:
        prepared = request.prepared
        length, images = len(prepared.prompt.token_ids), [span[:2] for span in prepared.prompt.images]
        super().__init__(length, length, prepared.priority, prepared.kv_budget, images)
        self.request, self.prepared, self.index = request, prepared, index
        self.tokens = prepared.prompt.token_ids  # shared with the other choices until it grows
        self.cache: CacheId | None = None
        self.finish_reason: FinishReason | None = None
        self.last_token_time = 0.0
        stream = prepared.sampling.stream + index * _CHOICE_STRIDE
        self._sampling = dataclasses.replace(prepared.sampling, stream=stream)
        self._reply = Reply(prepared.reply_format)
        self.constraint = Constraint(prepared.constraints, self._reply) if prepared.constraints else None
        self._error: str | None = None
        self._logprobs: list[TokenLogprob] = []
        self._stream = RequestStreamState()
        self._sent_text = self._sent_reasoning = self._sent_calls = 0

    @property
    def generated(self) -> int:
        return self.length - self.prompt_length

    @property
    def remaining(self) -> int:
        return self.prepared.max_tokens - self.generated

    def keys(self, length: int) -> Keys:
        prompt = self.request.keys
        if length <= self.prompt_length:
            return prompt[:length]
        return np.concatenate([prompt, self.tokens[self.prompt_length : length]])

    def row(self, cache: CacheId, start: int, tokens: list[int], draws: int) -> Row:
        allowed = self.constraint.allowed() if draws and self.constraint else None
        return Row(cache, start, tokens, draws, self.prepared.prompt, self._sampling, self.tokens, allowed)

    def accept(self, drawn: Drawn) -> None:
        """Take the next token, which may finish the choice."""
        if drawn.token in self.prepared.stop_token_ids:
            return self.finish("stop")
        if not self.generated:
            self.tokens = list(self.tokens)
        self.tokens.append(drawn.token)
        self.length += 1
        spell = self.prepared.tokenizer.token_bytes
        if self._sampling.top_logprobs is not None:
            top = [TokenLogprob(token, spell(token), logprob) for token, logprob in drawn.top]
            self._logprobs.append(TokenLogprob(drawn.token, spell(drawn.token), drawn.logprob, top))
        self._reply.push(spell(drawn.token))
        if self.constraint:
            self.constraint.advance(drawn.token)
        if self._reply.stop_str is not None or (self.constraint and self.constraint.complete):
            self.finish("stop")
        elif not self.remaining:
            self.finish("length")
        elif self.constraint and self.constraint.retired:
            self.constraint = None
        return None

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        self._reply.close(complete=reason == "stop")
        if reason == "length" and self._reply.stop_str is not None:
            reason = "stop"
        self.finish_reason = "tool_calls" if reason == "stop" and self._reply.tool_calls else reason
        self._error = error
        self.request.sequences.remove(self)

    def has_news(self, stream_interval: int) -> bool:
        self._stream.stream_interval = stream_interval
        return self._stream.should_send(self.generated, self.finish_reason is not None)

    def take_output(self) -> RequestOutput:
        reply, token_ids = self._reply, self.tokens[self.prompt_length :]
        output = RequestOutput(
            request_id=self.prepared.request_id,
            index=self.index,
            model=self.prepared.model,
            new_token_ids=token_ids[self._stream.sent_tokens :],
            new_text=reply.text[self._sent_text :],
            output_token_ids=token_ids,
            output_text=reply.text,
            new_reasoning=reply.reasoning[self._sent_reasoning :],
            new_tool_calls=reply.tool_calls[self._sent_calls :],
            new_tool_call_deltas=reply.take_deltas(),
            reasoning=reply.reasoning,
            tool_calls=list(reply.tool_calls),
            finish_reason=self.finish_reason,
            stop_str=reply.stop_str,
            error=self._error,
            finished=not self.request.sequences,
            prompt_tokens=self.prompt_length,
            cached_tokens=self.request.cached_tokens or 0,
            completion_tokens=len(token_ids),
            logprobs=None if self._sampling.top_logprobs is None else self._logprobs,
            reasoning_tokens=reply.reasoning_tokens,
        )
        self._stream.mark_sent(len(token_ids))
        self._sent_text, self._sent_reasoning = len(reply.text), len(reply.reasoning)
        self._sent_calls, self._logprobs = len(reply.tool_calls), []
        return output
