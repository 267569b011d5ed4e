"""Compiles JSON Schemas and tool calls to llguidance matchers, off the owner thread."""

import json
import threading
from collections.abc import Mapping
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from ..errors import RequestError
from .tokenizer import Tokenizer

# Compact but for one space: a model that likes white space would otherwise never finish.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class GrammarCompiler:
    def __init__(self, tokenizer: Tokenizer, vocab_size: int, eos_token_ids: frozenset[int]) -> None:
        self._tokenizer, self._vocab_size, self._eos = tokenizer, vocab_size, sorted(eos_token_ids)
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def for_response(self, response_format: Mapping[str, Any]) -> LLMatcher | None:
        if response_format["type"] == "text":
            return None
        named = response_format["type"] == "json_schema"
        schema = response_format["json_schema"]["schema"] if named else {"type": "object"}
        return self._compile(f"start: {_json_rule(schema)}", "response_format's schema")

    def for_call(self, functions: list[dict[str, Any]]) -> LLMatcher:
        """The body of one call. Each schema is a rule of its own, so that its $refs still resolve."""
        choices, rules = [], []
        for index, function in enumerate(functions):
            head = f'{{"name": {json.dumps(function["name"])}, "arguments": '
            schema = function.get("parameters") or {"additionalProperties": False}
            choices.append(f'{json.dumps(head)} arguments{index} "}}"')
            rules.append(f"arguments{index}: {_json_rule({'type': 'object', **schema})}")
        grammar = "\n".join([f"start: /[ \\n]/? ({' | '.join(choices)})", *rules])
        return self._compile(grammar, "the schema of a tool's parameters")

    def _compile(self, lark: str, subject: str) -> LLMatcher:
        matcher = LLMatcher(self._load_vocabulary(), LLMatcher.grammar_from_lark(lark), log_level=0)
        if not matcher.is_error():
            matcher.compute_bitmask()  # some faults show only now
        if matcher.is_error():
            raise RequestError(f"{subject} cannot be compiled: {matcher.get_error().splitlines()[0][:300]}")
        return matcher

    def _load_vocabulary(self) -> LLTokenizer:
        with self._lock:
            if self._vocabulary is None:
                backend = self._tokenizer.backend
                size = max(self._vocab_size, backend.get_vocab_size())
                self._vocabulary = LLTokenizer(backend.to_str(), n_vocab=size, eos_token=self._eos or None)
            return self._vocabulary


def _json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**schema, "x-guidance": _LAYOUT})
