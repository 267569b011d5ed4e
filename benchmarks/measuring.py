"""What the benchmarks share."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from typing import Any

import psutil

from threaded_engine import Engine

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MEDIUM = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
VISION = "HuggingFaceTB/SmolVLM-256M-Instruct"
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True}


def user(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


def seconds(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def median_ratio(baseline: Callable[[], float], other: Callable[[], float], rounds: int) -> float:
    """baseline / other, over alternating runs: a shared machine's speed drifts from second to second."""
    ratios = []
    for turn in range(rounds):
        order = (baseline, other) if turn % 2 else (other, baseline)
        times = {measure: measure() for measure in order}
        ratios.append(times[baseline] / times[other])
    return statistics.median(ratios)


def resident_mb() -> float:
    time.sleep(0.2)  # the engine tidies up just after its last output
    return psutil.Process().memory_info().rss / 1e6


@contextmanager
def streams(engine: Engine, count: int) -> Iterator[list[float]]:
    """Keeps streams running. Gives the list of the gaps between their tokens, as it grows."""
    gaps: list[float] = []
    done = Event()

    def run(number: int) -> None:
        last = None
        for _ in engine.stream(f"Chapter {number}.", temperature=1, ignore_eos=True):
            now = time.perf_counter()
            gaps.extend([now - last] if last else [])
            last = now
            if done.is_set():
                return

    with ThreadPoolExecutor(count) as pool:
        running = [pool.submit(run, number) for number in range(count)]
        while len(gaps) < 20 * count and not any(each.done() for each in running):
            time.sleep(0.05)
        try:
            yield gaps
        finally:
            done.set()
