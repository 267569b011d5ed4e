"""Memory, idle CPU and collectives per token under tensor parallelism.

mlx.launch --backend ring --hosts 127.0.0.1 -n 3 -- python benchmarks/ranks.py
"""

import functools
import time
from typing import Any

import mlx.core as mx
import psutil
from measuring import GREEDY, SMALL

from threaded_engine import (
    EngineConfig,
    GenerationConfig,
    Request,
    TextData,
    ThreadedEngine,
    register_debug_func,
)

TOKENS = 16


def main() -> None:
    collectives = 0

    def counted(collective: Any, *arguments: Any, **options: Any) -> mx.array:
        nonlocal collectives
        collectives += 1
        return collective(*arguments, **options)

    for name in ("all_sum", "all_gather"):
        setattr(mx.distributed, name, functools.partial(counted, getattr(mx.distributed, name)))
    register_debug_func("usage", lambda: [psutil.Process().memory_info().rss, time.process_time()])
    marks: list[tuple[float, int]] = []
    engine = ThreadedEngine.create()
    engine.init(
        "cpu",
        lambda outputs: marks.extend([(time.perf_counter(), collectives)] * len(outputs[0].new_token_ids)),
    )
    with engine:
        engine.reload(EngineConfig(SMALL, speculative_mode="disable").asjson())
        engine.add_request(Request("r", [TextData("Once")], GenerationConfig(max_tokens=TOKENS, **GREEDY)))
        while len(marks) < TOKENS:
            time.sleep(0.1)
        took, count = (last - first for first, last in zip(marks[0], marks[-1], strict=True))
        print(f"{count / (TOKENS - 1):.0f} collectives per token, {(TOKENS - 1) / took:.1f} tok/s")
        print(f"weights on each rank: {engine.metrics()['weight_bytes'] / 1e6:.0f} MB")
        before = engine.debug_call_func_on_all_worker("usage")
        time.sleep(10)
        for rank, (resident, cpu) in enumerate(engine.debug_call_func_on_all_worker("usage")):
            print(
                f"rank {rank}: {resident / 1e6:.0f} MB resident, {(cpu - before[rank][1]) / 10:.1%} idle CPU"
            )


if __name__ == "__main__":
    main()
