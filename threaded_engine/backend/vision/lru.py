"""A least-recently-used cache that is bounded in bytes."""

from typing import Generic, TypeVar

V = TypeVar("V")


class ByteLru(Generic[V]):
    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self._bytes = max_bytes, 0
        self._entries: dict[str, tuple[V, int]] = {}

    def get(self, key: str) -> V | None:
        if key not in self._entries:
            return None
        self._entries[key] = entry = self._entries.pop(key)
        return entry[0]

    def put(self, key: str, value: V, size: int) -> None:
        if key in self._entries or size > self._max_bytes:
            return
        self._entries[key] = value, size
        self._bytes += size
        while self._bytes > self._max_bytes:
            self._bytes -= self._entries.pop(next(iter(self._entries)))[1]

    def clear(self) -> None:
        self._entries, self._bytes = {}, 0
