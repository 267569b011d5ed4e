"""Hermes: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`. Qwen 2.5 and 3, and Granite 4.

It is also taught to a model whose template knows no tools.
"""

from collections.abc import Sequence

from ..grammars.rules import GAP, Function, Rules, text
from ..scanning import Reader, Reading
from ..tools import Toolset
from ..transcript import Transcript
from .base import ChatFormat
from .json_calls import json_call, read_json_calls


class Hermes(ChatFormat):
    opener, closer = "<tool_call>", "</tool_call>"

    def read_calls(self, reader: Reader, out: Transcript, toolset: Toolset) -> Reading[None]:
        return read_json_calls(reader, out)

    def grammar(self, rules: Rules, functions: Sequence[Function], several: bool) -> str:
        return f"{text(self.opener)} {GAP} {json_call(rules, functions)} {GAP} {text(self.closer)}"
