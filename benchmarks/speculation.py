"""Each speculative mode against none, on SmolLM2-360M with 135M as its draft."""

import functools
from typing import Any

from measuring import MEDIUM, SMALL, median_ratio, seconds, user

from threaded_engine import Engine

CODE = '''def summarise(orders, tax_rate):
    """Return the total and the number of items in a list of orders."""
    total = 0
    count = 0
    for order in orders:
        if order["status"] == "cancelled":
            continue
        for item in order["items"]:
            total += item["price"] * item["quantity"]
            count += item["quantity"]
    if count == 0:
        raise ValueError("there are no items to summarise")
    return {"total": round(total * (1 + tax_rate), 2), "count": count}
'''
TOPICS = ["the sea", "autumn", "a city at night", "friendship", "bread", "a long walk", "old maps", "rain"]
WORKLOADS = {
    "an edit of code": (
        [user(f"Copy this code exactly, but rename the function to report:\n```python\n{CODE}```")],
        128,
    ),
    "free prose": ([user("Write a short essay on why people travel.")], 96),
    "8 streams of prose": ([user(f"Write a paragraph about {topic}.") for topic in TOPICS], 32),
}


def run(engine: Engine, prompts: list[Any], max_tokens: int) -> float:
    """The whole request, its prompt included."""
    engine.reset()
    return seconds(lambda: engine.generate_batch(prompts, max_tokens=max_tokens, temperature=0))


def main() -> None:
    with Engine(MEDIUM, speculative_mode="disable") as plain:
        for mode, models in (("ngram", None), ("small_draft", [SMALL])):
            with Engine(MEDIUM, speculative_mode=mode, additional_models=models) as drafting:
                for name, workload in WORKLOADS.items():
                    timers = [functools.partial(run, engine, *workload) for engine in (plain, drafting)]
                    ratio, metrics = median_ratio(*timers, rounds=7), drafting.metrics()
                    print(
                        f"{mode:12}{name:20}{ratio:5.2f}x   {metrics['generated_tokens']} tokens, "
                        f"{metrics['accepted_tokens']} of {metrics['drafted_tokens']} drafted accepted",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
