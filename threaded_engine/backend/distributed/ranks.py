"""Tensor parallelism. Rank 0 schedules and samples; the others repeat its orders on their shards."""

import contextlib
import itertools
import json
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from ...config.settings import Footprint, Machine
from ...contracts.backend import CacheId, Checkpoint, Drawn, ImageSpan, Row, Runner, Sliced, TokenizedPrompt
from ...contracts.debug import call_debug_func
from ...errors import ConfigError, EngineError, describe
from ..execution.network import Network
from ..execution.runner import MlxRunner
from ..loading.checkpoints import MlxCheckpoint
from ..loading.libraries import mlx_lm_utils
from ..local import LocalBackend
from .link import Link, RankLost

# A rank that waits in a collective spins. So idle ranks agree to sleep this long between orders.
_REST_SECONDS = 0.25
_NO_PROMPT = TokenizedPrompt([])


def launched_hosts() -> list[str]:
    """The host of each rank, from what mlx.launch sets; empty outside a launch."""
    if "MLX_RANK" not in os.environ:
        return []
    if hostfile := os.environ.get("MLX_HOSTFILE"):
        with open(hostfile) as file:
            return [addresses[0].rpartition(":")[0] for addresses in json.load(file)]
    if devices := os.environ.get("MLX_IBV_DEVICES"):
        with open(devices) as file:
            return [str(rank) for rank in range(len(json.load(file)))]
    return [str(rank) for rank in range(int(os.environ.get("MLX_WORLD_SIZE", 1)))]


class RankBackend(LocalBackend):
    """An order is a list: the name of one of the `_do_` methods, then its arguments."""

    def __init__(self, hosts: list[str]) -> None:
        super().__init__()
        self._rank, self._hosts = int(os.environ["MLX_RANK"]), hosts
        self._sharers = hosts.count(hosts[self._rank])  # ranks on this host
        self._link: Link
        self._queued: list[list[Any]] = []  # orders that go out with the next one that needs an answer
        self._runners: dict[int, MlxRunner] = {}
        self._fetches: dict[int, Future[Checkpoint]] = {}
        self._loads: dict[int, Sliced[MlxRunner]] = {}
        self._numbers = itertools.count()
        self._rest_ends = 0.0
        self._threads = 0

    def machine(self) -> Machine:
        """Ranks on one host share its memory and its cores."""
        whole, sharers = super().machine(), self._sharers
        cores = max(1, whole.cores // sharers)
        return Machine(whole.memory_bytes // sharers, cores, whole.gpu, len(self._hosts))

    def estimate(self, checkpoint: Checkpoint, quantization: str | None, *, draft: bool = False) -> Footprint:
        whole = super().estimate(checkpoint, quantization)
        if draft:  # it runs whole, on rank 0
            return whole
        assert isinstance(checkpoint, MlxCheckpoint)
        _check_splits(checkpoint, len(self._hosts))
        return whole // len(self._hosts)

    def is_follower(self) -> bool:
        return self._rank > 0

    def claim(self, on_lost: Callable[[str], None]) -> None:
        super().claim(on_lost)
        self._link = Link(on_lost, crowded=self._sharers > super().machine().cores)

    # Rank 0

    def queue(self, *order: Any) -> None:
        self._queued.append(list(order))

    def send(self, *order: Any) -> None:
        time.sleep(max(0.0, self._rest_ends - time.monotonic()))
        orders, self._queued = [*self._queued, list(order)], []
        self._link.broadcast(orders)

    def _on_all_ranks(self, name: str, *arguments: Any) -> list[Any]:
        self.send(name, *arguments)
        return getattr(self, f"_do_{name}")(*arguments)

    def load(
        self, checkpoint: Checkpoint, quantization: str | None, *, draft: bool = False
    ) -> Sliced[Runner]:
        if draft:
            return (yield from self._load_alone(super().load(checkpoint, quantization)))
        number = next(self._numbers)
        self._fetches[number] = Future()
        self._fetches[number].set_result(checkpoint)
        try:
            while not all(self._on_all_ranks("fetch", number, checkpoint.name)):
                time.sleep(0.005)
                yield
            while not all(self._on_all_ranks("load", number, quantization)):
                yield
        except BaseException:
            self.drop(number)
            raise
        return _LeadingRunner(self, self._link, number, self._runners[number])

    def _load_alone(self, slices: Sliced[Runner]) -> Sliced[Runner]:
        """The other ranks must hear something meanwhile, or they would give this one up for lost."""
        with contextlib.closing(slices):
            while True:
                try:
                    next(slices)
                except StopIteration as done:
                    return done.value
                self.send("threads", self._threads)
                yield

    def drop(self, number: int) -> None:
        self.queue("drop", number)
        self._do_drop(number)

    def set_threads(self, count: int) -> None:
        super().set_threads(count)
        if count != self._threads:
            self._threads = count
            self.queue("threads", count)

    def call_on_all_ranks(self, name: str, argument: Any) -> list[Any]:
        try:
            argument = json.loads(json.dumps(argument, allow_nan=False))
        except (TypeError, ValueError) as error:
            raise EngineError(f"func_args must be JSON to reach other ranks: {error}") from None
        return self._on_all_ranks("call", name, argument)

    def heartbeat(self) -> float | None:
        if time.monotonic() >= self._rest_ends:
            self.send("rest")
            self._rest_ends = time.monotonic() + _REST_SECONDS
        return max(0.0, self._rest_ends - time.monotonic())

    def close(self) -> None:
        if not hasattr(self, "_link") or self._link.lost:
            return
        try:
            if not self.is_follower():
                self.send("exit")
        except RankLost:
            return
        self._link.close()
        for number in list(self._runners):
            self._do_drop(number)
        super().close()

    # The other ranks

    def follow(self) -> None:
        while True:
            for name, *arguments in self._link.broadcast():
                if name == "exit":
                    return
                try:
                    getattr(self, f"_do_{name}")(*arguments)
                except _SharedFailure:
                    continue  # rank 0 knows, and reports it

    def _do_rest(self) -> None:
        time.sleep(_REST_SECONDS)

    def _do_threads(self, count: int) -> None:
        super().set_threads(count)

    def _do_cache(self, number: int, method: str, *arguments: int) -> None:
        getattr(self._runners[number], method)(*arguments)

    def _do_step(self, number: int, rows: list[list[Any]]) -> None:
        with self._link.watched():
            self._runners[number].advance(
                [Row(c, at, tokens, draws, _NO_PROMPT, tentative=t) for c, at, tokens, draws, t in rows]
            )

    # Every rank

    def _do_fetch(self, number: int, model: str) -> list[bool]:
        """On another thread, as a download may outlast the watchdog's patience."""
        if number not in self._fetches:
            fetcher = ThreadPoolExecutor(1)
            self._fetches[number] = fetcher.submit(self.fetch, model)
            fetcher.shutdown(wait=False)
        fetch = self._fetches[number]
        return self._agree(lambda: fetch.done() and bool(fetch.result()))

    def _do_load(self, number: int, quantization: str | None) -> list[bool]:
        """One slice. Ranks keep in step, so the old model's steps and the probe's collectives line up."""
        if number not in self._loads:
            self._loads[number] = self._load(self._fetches.pop(number).result(), quantization, self._shard)

        def advance() -> bool:
            try:
                next(self._loads[number])
            except StopIteration as done:
                self._runners[number] = done.value
                del self._loads[number]
                self.release_memory()
            return number in self._runners

        return self._agree(advance)

    def _shard(self, network: Network) -> None:
        network.model.shard(self._link.group)

    def _do_call(self, name: str, argument: Any) -> list[Any]:
        return self._agree(lambda: json.loads(json.dumps(call_debug_func(name, argument), allow_nan=False)))

    def _do_drop(self, number: int) -> None:
        self._fetches.pop(number, None)
        if load := self._loads.pop(number, None):
            load.close()
        if runner := self._runners.pop(number, None):
            runner.close()
        if not self._link.lost:
            self.release_memory()

    def _agree(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result; or, if any rank failed, the same error on all of them."""
        with self._link.watched():
            try:
                outcome = [work(), None]
            except Exception as error:  # noqa: BLE001 - a rank's boundary: the others must hear of it
                outcome = [None, describe(error)]
        outcomes = self._link.gather(outcome)
        for rank, (_, problem) in enumerate(outcomes):
            if problem:
                raise _SharedFailure(f"on rank {rank}: {problem}")
        return [result for result, _ in outcomes]


class _SharedFailure(EngineError):
    """Every rank has seen it, so they are still in step."""


class _LeadingRunner:
    """Rank 0's shard. Every rank makes the same calls in the same order, so cache ids agree."""

    def __init__(self, backend: RankBackend, link: Link, number: int, shard: MlxRunner) -> None:
        self._backend, self._link, self._number, self._shard = backend, link, number, shard
        self.traits, self.vocab_size, self.forget_images = shard.traits, shard.vocab_size, shard.forget_images
        self.earliest, self.blocks = shard.earliest, shard.blocks

    def _everywhere(self, method: str, *arguments: int) -> Any:
        result = getattr(self._shard, method)(*arguments)
        self._backend.queue("cache", self._number, method, *arguments)
        return result

    def new_cache(self) -> CacheId:
        return self._everywhere("new_cache")

    def fork(self, cache: CacheId, length: int) -> CacheId:
        return self._everywhere("fork", cache, length)

    def truncate(self, cache: CacheId, length: int) -> None:
        self._everywhere("truncate", cache, length)

    def release(self, cache: CacheId) -> None:
        self._everywhere("release", cache)

    def encode_image(self, cache: CacheId, prompt: TokenizedPrompt, span: ImageSpan) -> Sliced[bool]:
        raise AssertionError("a vision model is refused before it is split")

    def run(self, rows: Sequence[Row]) -> list[list[Drawn]]:
        self._backend.send(
            "step",
            self._number,
            [[row.cache, row.start, row.tokens, row.wanted, row.tentative] for row in rows],
        )
        with self._link.watched():
            return self._shard.run(rows)

    def close(self) -> None:
        self._backend.drop(self._number)


def _check_splits(checkpoint: MlxCheckpoint, ranks: int) -> None:
    config = checkpoint.config
    if checkpoint.vision or not hasattr(mlx_lm_utils()._get_classes(config)[0], "shard"):
        raise ConfigError(
            f"{checkpoint.name} cannot be split over ranks; run it on 1, as replicas behind a router"
        )
    heads = config.get("num_attention_heads") or 1
    sizes = [heads, config.get("num_key_value_heads") or heads, config.get("intermediate_size") or heads]
    if group := (config.get("quantization") or {}).get("group_size"):
        sizes += [
            sizes[2] // group,
            heads * (config.get("head_dim") or config["hidden_size"] // heads) // group,
        ]
    workable = [count for count in range(1, heads + 1) if all(size % count == 0 for size in sizes)]
    if ranks not in workable:
        raise ConfigError(
            f"{checkpoint.name} has {sizes[0]} attention heads and {sizes[1]} KV heads, and cannot be "
            f"split over {ranks} ranks; these counts would work: {', '.join(map(str, workable))}"
        )
