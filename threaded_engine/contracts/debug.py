"""Functions that `debug_call_func_on_all_worker` can call."""

import os
import threading
from collections.abc import Callable
from typing import Any

from ..errors import EngineError, suggest

_functions: dict[str, Callable[..., Any]] = {}


def register_debug_func(name: str, func: Callable[..., Any]) -> None:
    """Make `func` callable by `name` on the owner thread of every engine in this process.

    It gets `func_args` as its one argument, or no argument if that is None.
    """
    if not isinstance(name, str) or not callable(func):
        raise EngineError("register_debug_func takes a name and a function")
    _functions[name] = func


def call_debug_func(name: str, argument: Any) -> Any:
    if name not in _functions:
        raise EngineError(
            f"no debug function is named {name!r}; add it with register_debug_func{suggest(name, _functions)}"
        )
    return _functions[name]() if argument is None else _functions[name](argument)


register_debug_func("worker_info", lambda: {"pid": os.getpid(), "thread": threading.current_thread().name})
