"""Reads a JSON body so that every parameter is either used or refused by name."""

from collections.abc import Iterator
from typing import Any, NoReturn

import orjson

from .errors import ApiError

_MAX_DEPTH = 64
_NAMES = {str: "a string", bool: "true or false", int: "an integer", list: "a list", dict: "an object"}


class Fields:
    """One JSON object. Take what is understood, then call `finish`. Null means unset."""

    def __init__(self, values: Any, where: str = "") -> None:
        self._where = where
        if not isinstance(values, dict):
            raise ApiError(400, f"{where or 'the body'} must be a JSON object", param=where or None)
        self._left = {key: value for key, value in values.items() if value is not None}

    @classmethod
    def parse(cls, body: bytes) -> "Fields":
        try:
            values = orjson.loads(body.removeprefix(b"\xef\xbb\xbf"))
        except orjson.JSONDecodeError as error:
            raise ApiError(400, f"the body is not valid JSON: {error}") from None
        level = [values]
        for _ in range(_MAX_DEPTH + 1):
            containers = [item for item in level if isinstance(item, dict | list)]
            level = [
                item for each in containers for item in (each.values() if isinstance(each, dict) else each)
            ]
        if containers:
            raise ApiError(400, f"the body is nested more than {_MAX_DEPTH} deep")
        return cls(values)

    def path(self, key: str) -> str:
        return f"{self._where}.{key}" if self._where else key

    def refuse(self, key: str, problem: str) -> NoReturn:
        raise ApiError(400, f"{self.path(key)} {problem}", param=self.path(key))

    def take(self, key: str, *kinds: type, required: bool = False) -> Any:
        """With no `kinds`, any type is taken: the engine checks the value."""
        value = self._left.pop(key, None)
        if value is None and required:
            self.refuse(key, "is required")
        if value is not None and kinds and type(value) not in kinds:
            self.refuse(key, "must be " + " or ".join(_NAMES[kind] for kind in kinds))
        return value

    def take_all(self, *keys: str) -> dict[str, Any]:
        return {key: self._left.pop(key) for key in keys if key in self._left}

    def one_of(self, key: str, *options: Any, required: bool = False) -> Any:
        """Also for a parameter of which only the neutral value can be honoured."""
        value = self.take(key, required=required)
        if value is not None and value not in options:
            supported = ", ".join(orjson.dumps(option).decode() for option in options)
            self.refuse(
                key, f"is not supported as {orjson.dumps(value).decode()[:60]}; it may be {supported}"
            )
        return value

    def child(self, key: str, *, required: bool = False) -> "Fields":
        return Fields(self.take(key, dict, required=required) or {}, self.path(key))

    def children(self, key: str, items: list[Any] | None) -> Iterator["Fields"]:
        """The objects of a list that was taken from `key`. Each is finished after its turn."""
        for index, item in enumerate(items or ()):
            yield (child := Fields(item, f"{self.path(key)}[{index}]"))
            child.finish()

    def let_pass(self, *keys: str) -> None:
        """Only for parameters that cannot change the answer."""
        self.take_all(*keys)

    def finish(self) -> None:
        for key in self._left:
            self.refuse(key[:100], "is not a supported parameter")
