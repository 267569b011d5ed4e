"""Calls that are JSON objects with a name and arguments, as several formats have them."""

from collections.abc import Sequence

from ..grammars.rules import GAP, Function, Rules, either, text
from ..scanning import Malformed, Reader, Reading, Sink, read_whole
from ..transcript import Transcript
from .base import end_call
from .literals import at_text, has_item, quoted, read_key, read_object, read_text, read_value


def read_json_calls(reader: Reader, out: Transcript) -> Reading[None]:
    """One call, or a list of them."""
    yield from reader.space()
    if not (yield from reader.take("[")):
        return (yield from _read_call(reader, out))
    count = 0
    while (yield from has_item(reader, "]", count)):
        yield from _read_call(reader, out)
        count += 1
    if not count:
        raise Malformed


def read_named_call(reader: Reader, out: Transcript, name: str) -> Reading[None]:
    """The arguments of a call whose name stood before them."""
    out.begin_call(name)
    yield from read_object(reader, out.add_arguments)
    end_call(reader, out)


def _read_call(reader: Reader, out: Transcript) -> Reading[None]:
    yield from reader.expect("{")
    early: list[str] = []  # arguments that come before the name
    named, has_arguments, count = False, False, 0
    while (yield from has_item(reader, "}", count)):
        key = yield from read_key(reader)
        if key == "name" and not named:
            out.begin_call((yield from read_text(reader)))
            out.add_arguments("".join(early))
            named = True
        elif key in ("arguments", "parameters") and not has_arguments:
            yield from _read_arguments(reader, out.add_arguments if named else early.append)
            has_arguments = True
        else:
            yield from read_value(reader, lambda _: None)
        count += 1
    if not named:
        raise Malformed
    out.add_arguments("" if has_arguments else "{}")
    end_call(reader, out)


def _read_arguments(reader: Reader, sink: Sink) -> Reading[None]:
    yield from reader.space()
    if (yield from at_text(reader)):  # as OpenAI's API has them
        read_whole((yield from read_text(reader)) or "{}", lambda inner: read_object(inner, sink))
    elif (yield from reader.take("null", "None", "[]")):
        sink("{}")
    else:
        yield from read_object(reader, sink)


def json_call(
    rules: Rules, functions: Sequence[Function], key: str = '"\\"arguments\\""', tail: str = ""
) -> str:
    named = either(
        f"{text(quoted(name))} /, ?/ {key} /: ?/ {rules.json(schema)}" for name, schema in functions
    )
    return rules.rule(f'"{{\\"name\\"" /: ?/ {named} {tail} "}}"')


def listed(call: str, several: bool) -> str:
    return f'{GAP} "[" {call} {f"(/, ?/ {call})*" if several else ""} "]"'
