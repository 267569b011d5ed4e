"""Time to the first token of a 2,000-token prompt in a new process, with and without `prefix_cache_dir`."""

import argparse
import multiprocessing
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from measuring import GREEDY, SMALL

from threaded_engine import Engine, TokenData

PROMPT = [TokenData(random.Random(0).choices(range(100, 20000), k=2000))]


def answer(model: str, settings: dict[str, Any]) -> tuple[float, list[tuple[int, float]]]:
    with Engine(model, **settings) as engine:
        began = time.perf_counter()
        stream = engine.stream(PROMPT, max_tokens=16, logprobs=True, **GREEDY)
        outputs = [next(stream)]
        took = time.perf_counter() - began
        return took, [
            (each.token_id, each.logprob) for out in [*outputs, *stream] for each in out.logprobs or ()
        ]


def in_new_process(model: str, **settings: Any) -> tuple[float, list[tuple[int, float]]]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(answer, model, settings).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        plain = {"quantization": options.quantization}
        cached = plain | {"prefix_cache_dir": folder}
        saving, bits = in_new_process(options.model, **cached)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        runs = [
            in_new_process(options.model, **each) for _ in range(options.rounds) for each in (plain, cached)
        ]
    without, restored = (statistics.median(took for took, _ in runs[first::2]) for first in (0, 1))
    print(f"without the cache {without:.2f} s; while filling it {saving:.2f} s; {size / 1e6:.0f} MB on disk")
    print(f"after a restart {restored:.3f} s: {without / restored:.0f} times as soon")
    print("the same bits" if all(found == bits for _, found in runs) else "OTHER BITS")


if __name__ == "__main__":
    main()
