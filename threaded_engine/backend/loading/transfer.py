"""Downloads from Hugging Face in a way that can be stopped.

`snapshot_download` works on an executor, whose threads neither Ctrl-C nor the interpreter's exit gets
past. So the files are fetched on daemon threads, and it is left only the cache's records to write.
"""

import queue
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub as hub
from huggingface_hub.utils import filter_repo_objects, tqdm  # type: ignore[attr-defined]
from huggingface_hub.utils._xet import abort_xet_session

from ...contracts.progress import download_progress

_THREADS = 8
_REPORT_SECONDS = 0.1
_STOP_SECONDS = 0.4  # for the threads to notice, and to remove their partial files


def snapshot(repo: str, revision: str | None, rounds: Sequence[list[str]], ignore: list[str]) -> Path:
    """The result and the errors of `snapshot_download`, for each round of patterns in turn. Their
    progress has one total."""
    try:
        commit = hub.repo_info(repo, revision=revision).sha
        entries = hub.list_repo_tree(repo, recursive=True, revision=commit)
        sizes = {entry.path: entry.size for entry in entries if isinstance(entry, hub.RepoFile)}
    except Exception:  # noqa: BLE001 - met again below, where it is put into words
        commit, sizes = None, {}
    wanted = [
        list(filter_repo_objects(sizes, allow_patterns=each, ignore_patterns=ignore)) for each in rounds
    ]
    transfer = _Transfer(repo, commit, {name: sizes[name] for names in wanted for name in names})
    for allow, names in zip(rounds, wanted, strict=True):
        transfer.run(names)
        folder = hub.snapshot_download(
            repo, revision=revision, allow_patterns=allow, ignore_patterns=ignore, tqdm_class=_NoBar
        )
    return Path(str(folder))


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


class _Stopped(Exception):
    pass


class _Transfer:
    def __init__(self, repo: str, commit: str | None, sizes: dict[str, int]) -> None:
        self._repo, self._commit, self._sizes = repo, commit, sizes
        self._done = dict.fromkeys(sizes, 0)
        self._endings: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._stopped = False

    def run(self, names: Collection[str]) -> None:
        progress, running, shared = download_progress.get(), min(_THREADS, len(names)), iter(names)
        threads = [
            threading.Thread(target=self._work, args=[shared], name="threaded-engine-download", daemon=True)
            for _ in range(running)
        ]
        try:
            for thread in threads:
                thread.start()
            while running:
                if progress:
                    progress(sum(self._done.values()), sum(self._sizes.values()))
                try:
                    error = self._endings.get(timeout=_REPORT_SECONDS)
                except queue.Empty:
                    continue
                if error:
                    raise error
                running -= 1
        except BaseException:
            self._stop(threads)
            raise

    def _stop(self, threads: list[threading.Thread]) -> None:
        self._stopped, deadline = True, time.monotonic() + _STOP_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            abort_xet_session()  # type: ignore[no-untyped-call]  # Xet pays no heed to a bar that raises
            thread.join(max(0, deadline - time.monotonic()))

    def _work(self, names: Iterator[str]) -> None:
        try:
            for name in names:
                if not self._stopped:
                    hub.hf_hub_download(self._repo, name, revision=self._commit, tqdm_class=self._bar(name))
                    self._done[name] = self._sizes[name]
        except Exception as error:  # noqa: BLE001 - raised again in `run`
            self._endings.put(error)
        else:
            self._endings.put(None)

    def _bar(self, name: str) -> type[tqdm]:
        transfer = self

        class Bar(tqdm):
            """Xet has two for a file, of the bytes received and written. A disabled one does not count."""

            counted = 0

            def update(self, n: float | None = 1) -> Any:
                if transfer._stopped:
                    raise _Stopped
                self.counted += int(n or 0)
                transfer._done[name] = min(max(transfer._done[name], self.counted), transfer._sizes[name])
                return super().update(n)

        return Bar
