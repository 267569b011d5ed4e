"""Imports the model libraries without their side effects on the host's process."""

import functools
import importlib
import resource
import threading
from types import ModuleType
from typing import Any

_importing = threading.Lock()


@functools.cache
def mlx_lm_utils() -> ModuleType:
    return _import("mlx_lm.utils")


@functools.cache
def mlx_vlm_utils() -> ModuleType:
    return _import("mlx_vlm.utils")


def _import(name: str) -> ModuleType:
    """mlx-lm sets the limit on open files when imported. It lowers the hard limit for good, which
    would starve a server of sockets, and fails where that is lower already."""
    importer = threading.get_ident()
    with _importing:
        set_limit = resource.setrlimit

        def unless_importing(*arguments: Any) -> None:
            if threading.get_ident() != importer or resource.setrlimit is not unless_importing:
                set_limit(*arguments)

        resource.setrlimit = unless_importing
        try:
            return importlib.import_module(name)
        finally:
            resource.setrlimit = set_limit
