"""A forked child has its parent's memory, but none of the threads of an engine or of MLX."""

import os

from ..errors import EngineError

ADVICE = "start the process with multiprocessing's 'spawn' method, and create the engine there"


class Birthplace:
    """The process in which an engine was made. Ask it before taking a lock: the holder may be gone."""

    def __init__(self) -> None:
        self._pid = os.getpid()

    @property
    def is_here(self) -> bool:
        return os.getpid() == self._pid

    def require(self) -> None:
        if not self.is_here:
            raise EngineError(f"an engine cannot be used in a forked child; {ADVICE}")
