"""A timeline of requests and reloads."""

import json
import time
from collections import deque
from typing import Any

from ..errors import ConfigError


class EventTraceRecorder:
    """Keeps the newest `max_events` events. Thread-safe."""

    def __init__(self, max_events: int = 50_000) -> None:
        if not isinstance(max_events, int) or max_events < 1:
            raise ConfigError(f"max_events must be a whole number from 1 up, not {max_events!r}")
        self._events: deque[tuple[str, str, float, float | None, dict[str, Any]]] = deque(maxlen=max_events)

    def add_event(self, request_id: str, event: str) -> None:
        """Record an instant on the request's track."""
        self._events.append((request_id, event, time.perf_counter(), None, {}))

    def add_span(self, request_id: str, event: str, since: float, /, **args: Any) -> None:
        """Record something that began at `since`, by `time.perf_counter()`, and ends now."""
        self._events.append((request_id, event, since, time.perf_counter() - since, args))

    def dump_json(self) -> str:
        """Chrome's trace format, which Perfetto opens: one track per request."""
        tracks: dict[str, int] = {}
        events = []
        for request_id, name, start, duration, args in self._events.copy():
            track = tracks.setdefault(request_id, len(tracks) + 1)
            kind = {"ph": "i", "s": "t"} if duration is None else {"ph": "X", "dur": duration * 1e6}
            args = {"request_id": request_id, **args}
            events.append({"name": name, "ts": start * 1e6, "pid": 1, "tid": track, "args": args, **kind})
        names = [
            {"name": "thread_name", "ph": "M", "ts": 0, "pid": 1, "tid": track, "args": {"name": request_id}}
            for request_id, track in tracks.items()
        ]
        return json.dumps(events + names)
