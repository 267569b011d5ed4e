"""`bench`: what a host would see, through the public API."""

import argparse
import itertools
import json
import resource
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from threaded_engine import Engine

from .console import Console
from .loading import load_engine

PROMPT = "Tell me a long story about a lighthouse keeper and a storm."
_IDLE_SECONDS = 1.0
_COLUMNS = {
    "streams": "streams",
    "time_to_first_token_ms": "first token ms",
    "time_between_tokens_p50_ms": "between, median ms",
    "time_between_tokens_p99_ms": "between, p99 ms",
    "tokens_per_second": "tok/s",
    "drafted_tokens": "drafted",
    "accepted_tokens": "accepted",
}


def run(arguments: argparse.Namespace, console: Console) -> None:
    with load_engine(arguments, console) as engine:
        engine.generate(arguments.prompt, max_tokens=2)
        runs = [
            _measure(engine, arguments.prompt, streams, arguments.max_tokens) for streams in arguments.streams
        ]
        metrics = engine.metrics()
        time.sleep(0.2)
        before = time.process_time()
        time.sleep(_IDLE_SECONDS)
        idle_share = (time.process_time() - before) / _IDLE_SECONDS
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    report = {
        **{key: metrics[key] for key in ("model", "kernels", "batching", "speculative_mode")},
        "runs": runs,
        "peak_memory_mb": round(peak / 1e6),
        "idle_cpu_percent": round(100 * idle_share, 2),
    }
    print(json.dumps(report, indent=2) if arguments.json else _table(report))


def _measure(engine: Engine, prompt: str, streams: int, max_tokens: int) -> dict[str, Any]:
    def token_times(index: int) -> list[float]:
        # Numbered, so that the streams differ as real ones do.
        messages = [{"role": "user", "content": f"{index + 1}. {prompt}"}]
        times: list[float] = []
        for output in engine.stream(messages, max_tokens=max_tokens, temperature=0, ignore_eos=True, n=1):
            times += [time.perf_counter()] * len(output.new_token_ids)
        return times or [time.perf_counter()]

    engine.reset()
    with ThreadPoolExecutor(streams) as pool:
        began = time.perf_counter()
        timelines = list(pool.map(token_times, range(streams)))
    seconds = max(times[-1] for times in timelines) - began
    gaps = sorted(later - earlier for times in timelines for earlier, later in itertools.pairwise(times)) or [
        0
    ]
    metrics = engine.metrics()
    return {
        "streams": streams,
        "time_to_first_token_ms": round(1000 * statistics.median(times[0] - began for times in timelines), 1),
        "time_between_tokens_p50_ms": round(1000 * statistics.median(gaps), 1),
        "time_between_tokens_p99_ms": round(1000 * gaps[len(gaps) * 99 // 100], 1),
        "tokens_per_second": round(metrics["generated_tokens"] / seconds, 1),
        "drafted_tokens": metrics["drafted_tokens"],
        "accepted_tokens": metrics["accepted_tokens"],
    }


def _table(report: dict[str, Any]) -> str:
    rows = [_COLUMNS, *report["runs"]]
    lines = [
        "   ".join(f"{row[key]:>{max(len(title), 7)}}" for key, title in _COLUMNS.items()) for row in rows
    ]
    heading = "{model}: {kernels} kernels, {batching} batching, speculation {speculative_mode}".format(
        **report
    )
    return "\n".join(
        [heading, *lines, "peak memory {peak_memory_mb} MB, idle CPU {idle_cpu_percent}%".format(**report)]
    )
