"""Granite 3: `<|tool_call|>[{"name": ..., "arguments": {...}}, ...]`."""

from collections.abc import Sequence

from ..grammars.rules import Function, Rules, text
from ..scanning import Reader, Reading
from ..tools import Toolset
from ..transcript import Transcript
from .base import Call, ChatFormat, write_json
from .json_calls import json_call, listed, read_json_calls


class Granite(ChatFormat):
    opener, repeats = "<|tool_call|>", False
    text_markers = ("<response>", "</response>")

    def read_calls(self, reader: Reader, out: Transcript, toolset: Toolset) -> Reading[None]:
        return read_json_calls(reader, out)

    def grammar(self, rules: Rules, functions: Sequence[Function], several: bool) -> str:
        return f"{text(self.opener)} {listed(json_call(rules, functions), several)}"

    def write(self, calls: Sequence[Call]) -> str:
        return f"{self.opener}[{', '.join(write_json(*call) for call in calls)}]"
