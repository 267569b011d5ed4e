"""Any other format for which mlx-lm has a parser. A call comes whole, and a forced one is JSON."""

import json
import logging
from collections.abc import Sequence
from typing import Any

from ...contracts.backend import ToolFormat
from ..grammars.rules import GAP, Function, Rules, text
from ..scanning import Malformed, Markers, Reader, Reading, read_whole
from ..tools import Toolset
from ..transcript import Transcript
from .base import ChatFormat
from .json_calls import json_call, read_json_calls
from .tagged import types_of

logger = logging.getLogger("threaded_engine")


class Borrowed(ChatFormat):
    reads_history = False  # Kimi's parser takes the name from an id that only the model writes

    def __init__(self, lent: ToolFormat) -> None:
        self.opener, self.closer, self._parse = lent.start, lent.end, lent.parse
        self._end = Markers(*filter(None, [lent.end]))

    def read_calls(self, reader: Reader, out: Transcript, toolset: Toolset) -> Reading[None]:
        body = [(yield from reader.space())]
        if (yield from reader.peek('{"name"')):
            return (yield from read_json_calls(reader, out))
        if not (yield from reader.up_to(self._end, body.append)) and reader.cut_short:
            raise Malformed
        return read_whole(self._as_json("".join(body), toolset), lambda whole: read_json_calls(whole, out))

    def _as_json(self, body: str, toolset: Toolset) -> str:
        try:
            parsed: Any = self._parse(body, [_plainly_typed(*each) for each in toolset.parameters.items()])
            return json.dumps(parsed, allow_nan=False)
        except Exception as error:  # these parsers raise whatever an odd value leads to
            logger.debug("a tool call could not be parsed", exc_info=error)
            raise Malformed from None

    def grammar(self, rules: Rules, functions: Sequence[Function], several: bool) -> str:
        end = f"{GAP} {text(self.closer)}" if self.closer else ""
        return f"{text(self.opener)} {GAP} {json_call(rules, functions)} {end}"


def _plainly_typed(name: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """These parsers look at a parameter's own `type`, and Pydantic puts it behind `anyOf` or `$ref`."""
    properties = parameters.get("properties")
    typed = {}
    for key, schema in properties.items() if isinstance(properties, dict) else ():
        kinds = types_of(parameters, key)
        if len(own := kinds - {"null"}) == 1:
            schema = {"type": min(own), "anyOf": [{"type": kind} for kind in kinds]}
        typed[key] = schema
    return {"type": "function", "function": {"name": name, "parameters": parameters | {"properties": typed}}}
