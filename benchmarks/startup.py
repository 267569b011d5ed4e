"""From a new process to its first token, beside llama-cpp-python. Every file has been read before.

    python startup.py [--rounds 5] [--only 135M]

Needs what race.py needs, and the files that convert.py makes of SmolLM2-135M and 1.7B.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

from contenders import THREADS, gguf_file
from convert import converted
from measuring import LARGE, SMALL

PROMPT = "The capital of France is"
ENGINE = f"""
import sys
from threaded_engine import Engine
with Engine(sys.argv[1], quantization=sys.argv[2] or None, num_threads={THREADS}) as engine:
    print(repr(engine.generate({PROMPT!r}, max_tokens=1, temperature=0).output_text), flush=True)
"""
PEER = f"""
import sys
from llama_cpp import Llama
model = Llama(sys.argv[1], n_threads={THREADS}, n_threads_batch={THREADS}, verbose=False)
print(repr(model({PROMPT!r}, max_tokens=1, temperature=0)["choices"][0]["text"]), flush=True)
"""


def first_token(script: str, *arguments: object) -> float:
    began, command = time.perf_counter(), [sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        line, elapsed = process.stdout.readline(), time.perf_counter() - began
    if "Paris" not in line:
        raise RuntimeError(f"{arguments[0]} answered {line!r}")
    return elapsed


def compare(name: str, ours: tuple[object, str], theirs: object, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["THREADED_ENGINE_CACHE"] = cache
        first, _ = first_token(ENGINE, *ours), first_token(PEER, theirs)
        pairs = [(first_token(ENGINE, *ours), first_token(PEER, theirs)) for _ in range(rounds)]
    engine, peer = map(statistics.median, zip(*pairs, strict=True))
    print(
        f"{name:16}engine {engine:.2f} s   llama-cpp-python {peer:.2f} s   {engine / peer:.2f}x   "
        f"(with the engine's cache empty: {first:.1f} s)",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="the rows whose names have this text")
    args = parser.parse_args()

    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    for name, model, weights, quantization in (
        ("135M bf16", SMALL, "stored", ""),
        ("1.7B q4", LARGE, "q4", "q4"),
        ("1.7B Q4_0 file", LARGE, "q4", None),
    ):
        if args.only in name:
            file = gguf_file(converted(model), weights)
            compare(name, (file, "") if quantization is None else (model, quantization), file, args.rounds)


if __name__ == "__main__":
    main()
