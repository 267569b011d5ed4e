"""The only code that imports MLX."""

import os
import sys

from ..contracts.backend import Backend
from ..contracts.forks import ADVICE
from ..errors import EngineError

_IMPORT_BYTES = 8  # mlx-lm makes two scalars when it is imported

_created = False
_threads_lost = False  # MLX had run before this process was forked, and would wait for them for ever


def create_backend() -> Backend:
    global _created
    if _threads_lost:
        raise EngineError(f"MLX cannot run in a child that was forked after its parent used MLX; {ADVICE}")
    _created = True
    from .distributed.ranks import RankBackend, launched_hosts
    from .local import LocalBackend

    hosts = launched_hosts()
    return RankBackend(hosts) if len(hosts) > 1 else LocalBackend()


def _note_fork() -> None:
    global _threads_lost
    peak_memory = getattr(sys.modules.get("mlx.core"), "get_peak_memory", int)
    _threads_lost = _created or peak_memory() > _IMPORT_BYTES


os.register_at_fork(after_in_child=_note_fork)
