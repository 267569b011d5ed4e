"""What one start works out, kept on disk for the next.

An entry is named by a hash of all that it was made from, and checked when it is read. Whatever cannot
be read or written is passed over, so the folder may be full, read-only, shared or deleted at any time.
"""

import contextlib
import functools
import importlib.util
import json
import logging
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import platformdirs
import xxhash

from ...errors import ConfigError

logger = logging.getLogger("threaded_engine")

_VERSION = 1
_DEFAULT_BYTES = 16 << 30
_OURS = re.compile(r"[a-z]+-[0-9a-f]{32}(\.[0-9a-f]+\.partial)?")
_CHECK_BYTES = 8


class Entry:
    """A file of records, each followed by its checksum. Any thread may read or write a record."""

    def __init__(self, kind: str, *made_from: object) -> None:
        home = os.environ.get("THREADED_ENGINE_CACHE") or platformdirs.user_cache_dir("threaded-engine")
        key = xxhash.xxh3_128_hexdigest(json.dumps([_VERSION, made_from], sort_keys=True).encode())
        self._path = Path(os.path.expanduser(home), f"{kind}-{key}")
        self._seed = int(key[:15], 16)

    @staticmethod
    def span(size: int) -> int:
        """How much of the file a record takes."""
        return size + _CHECK_BYTES

    @contextlib.contextmanager
    def reading(self) -> Iterator[Callable[[int, Any], bool] | None]:
        """A function that reads the record at an offset into a buffer, and says whether it is sound."""
        try:
            file = os.open(self._path, os.O_RDONLY) if limit() else None
        except OSError:
            file = None
        if file is None:
            yield None
            return

        def read(offset: int, buffer: Any) -> bool:
            check = bytearray(_CHECK_BYTES)
            with contextlib.suppress(OSError):
                os.preadv(file, [buffer, check], offset)
            return check == self._check(offset, buffer)

        with contextlib.suppress(OSError):
            os.utime(self._path)  # the entries that were used longest ago go first
        try:
            yield read
        finally:
            os.close(file)

    @contextlib.contextmanager
    def writing(self, size: int) -> Iterator[Callable[[int, Any], None] | None]:
        """A function that writes a record at an offset. The entry appears whole, or not at all."""
        partial = self._path.with_suffix(f".{secrets.token_hex(8)}.partial")
        errors: list[object] = []
        try:
            _make_room(self._path.parent, size)
            file = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        except OSError as error:
            logger.debug("%s is not cached: %s", self._path.name, error)
            file = None
        if file is None:
            yield None
            return

        def write(offset: int, buffer: Any) -> None:
            try:
                parts = [buffer, self._check(offset, buffer)]
                if not errors and os.pwritev(file, parts, offset) < self.span(len(buffer)):
                    errors.append("the disk is full")
            except OSError as error:
                errors.append(error)

        try:
            yield write
            if not errors:
                with contextlib.suppress(OSError):
                    partial.replace(self._path)
        finally:
            with contextlib.suppress(OSError):
                os.close(file)
            with contextlib.suppress(OSError):
                partial.unlink()

    def load(self) -> Any:
        """For an entry that is one JSON value. None if there is none."""
        with self.reading() as read, contextlib.suppress(OSError):
            text = bytearray(max(0, self._path.stat().st_size - _CHECK_BYTES))
            if read and read(0, text):
                return json.loads(text)
        return None

    def store(self, value: Any) -> None:
        text = json.dumps(value).encode()
        with self.writing(self.span(len(text))) as write:
            if write:
                write(0, text)

    def recall(self, make: Callable[[], Any]) -> Any:
        """The value, which is made and stored if need be. Either way it has been through JSON."""
        if (value := self.load()) is None:
            self.store(value := json.loads(json.dumps(make())))
        return value

    def _check(self, offset: int, buffer: Any) -> bytes:
        return xxhash.xxh3_64_digest(buffer, self._seed + offset)


def limit() -> int:
    """In bytes. 0 turns the cache off."""
    written = os.environ.get("THREADED_ENGINE_CACHE_BYTES", "").strip() or str(_DEFAULT_BYTES)
    if not written.isdecimal():
        raise ConfigError(f"THREADED_ENGINE_CACHE_BYTES must be a whole number of bytes, not {written!r}")
    return int(written)


@functools.cache
def version_of(*modules: str) -> str:
    """A hash of the files of these modules, for the key of what their code makes. Imports no library."""
    digest = xxhash.xxh3_128()
    for module in modules:
        spec: Any = importlib.util.find_spec(module)
        digest.update(Path(spec.origin).read_bytes())
    return digest.hexdigest()


def _make_room(folder: Path, size: int) -> None:
    if size > limit():
        raise OSError("it is larger than the cache may be")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    entries = []
    for path in folder.iterdir():
        if _OURS.fullmatch(path.name):
            with contextlib.suppress(FileNotFoundError):
                entries.append(((found := path.stat()).st_mtime, found.st_size, path))
    excess = size + sum(entry[1] for entry in entries) - limit()
    if shutil.disk_usage(folder).free < 2 * size:
        raise OSError("the disk is nearly full")
    for _, freed, path in sorted(entries):
        if excess > 0:
            path.unlink(missing_ok=True)
            excess -= freed
