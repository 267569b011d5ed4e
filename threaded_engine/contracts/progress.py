"""Lets whoever asked for a model follow its download, and stop it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeAlias

# Gets the bytes done and their total several times a second, on the thread that fetches. It raises to stop.
Progress: TypeAlias = Callable[[int, int], None]

download_progress: ContextVar[Progress | None] = ContextVar("download_progress", default=None)
