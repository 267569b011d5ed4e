"""What sampling costs against greedy, and how often quantised weights pick the reference's token."""

import functools
import json
from pathlib import Path
from typing import Any

from measuring import SMALL, median_ratio, seconds

from threaded_engine import Engine, TokenData

CASES = json.loads((Path(__file__).parents[1] / "tests/reference/smollm2-135m.json").read_text())["cases"]


def run(engine: Engine, streams: int, **sampling: Any) -> float:
    return seconds(
        lambda: engine.generate_batch(["Once"] * streams, max_tokens=8, ignore_eos=True, **sampling)
    )


def agreement(engine: Engine) -> float:
    picks = [
        engine.generate(
            [TokenData(case["prompt_token_ids"] + case["token_ids"][:at])], max_tokens=1, temperature=0
        ).output_token_ids
        == [token]
        for case in CASES
        for at, token in enumerate(case["token_ids"])
    ]
    return sum(picks) / len(picks)


def main() -> None:
    for weights in (None, "q8", "q4"):
        with Engine(SMALL, quantization=weights, speculative_mode="disable") as engine:
            line = f"{weights or 'bf16':5} agrees with the reference {agreement(engine):.1%}; sampling costs"
            for streams in (1, 8):
                sampled = functools.partial(run, engine, streams, temperature=0.8, top_p=0.95)
                greedy = functools.partial(run, engine, streams, temperature=0)
                line += f" {median_ratio(sampled, greedy, rounds=41) - 1:+.1%} at {streams} stream(s)"
            print(line, flush=True)


if __name__ == "__main__":
    main()
