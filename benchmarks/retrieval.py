"""Embeds 256 passages of about 128 tokens with MiniLM, against sentence-transformers and ONNX Runtime.

python benchmarks/retrieval.py PYTHON   # an interpreter that has those two

Each contender has a process of its own and all the cores, and they take turns. Tokenising is timed too.
On a busy machine, --one-core compares the CPU time of one thread each, on 32 passages a round.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
COUNTS = {False: 256, True: 32}  # by --one-core
Embed = Callable[[list[str]], np.ndarray]


def ours(threads: int | None, quantization: str | None = None) -> Embed:
    from threaded_engine import Engine

    return Engine(MODEL, num_threads=threads, quantization=quantization).embed


def on_pytorch(threads: int | None) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads or torch.get_num_threads())
    return SentenceTransformer(MODEL, device="cpu").encode


def on_onnx_runtime(threads: int | None, batch_size: int = 8) -> Embed:
    """In batches of like length, as sentence-transformers makes them."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or 0
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.enable_truncation(256)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

    def embed(texts: list[str]) -> np.ndarray:
        order, sums = np.argsort([len(text) for text in texts]), []
        for start in range(0, len(texts), batch_size):
            batch = tokenizer.encode_batch([texts[index] for index in order[start : start + batch_size]])
            inputs = {name: np.array([getattr(each, key) for each in batch]) for name, key in fields.items()}
            sums.append((session.run(None, inputs)[0] * inputs["attention_mask"][..., None]).sum(axis=1))
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


OURS = {"threaded-engine": ours, "threaded-engine, q8": lambda threads: ours(threads, "q8")}
PEERS = {"sentence-transformers": on_pytorch, "ONNX Runtime": on_onnx_runtime}


def passages(count: int) -> list[str]:
    """From 100 to 156 tokens: runs of the licence's words, which are nearly all one token."""
    words = [word for word in (Path(__file__).parents[1] / "LICENSE").read_text().split() if word.isalpha()]
    draw = random.Random(0)
    return [
        " ".join(words[draw.randrange(len(words) - 160) :][: draw.randint(91, 144)]) for _ in range(count)
    ]


def contend(name: str, one_core: bool) -> None:
    """One round for each line of input."""
    embed, texts = (OURS | PEERS)[name](1 if one_core else None), passages(COUNTS[one_core])
    clock = time.process_time if one_core else time.perf_counter
    print(json.dumps(embed(texts[:8]).tolist()), flush=True)
    for _ in sys.stdin:
        began = clock()
        embed(texts)
        print(clock() - began, flush=True)


def compare(python: str, rounds: int, one_core: bool) -> None:
    with contextlib.ExitStack() as running:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        processes = {
            name: running.enter_context(
                subprocess.Popen(
                    [sys.executable if name in OURS else python, __file__, "--as", name, *sys.argv[1:]],
                    **pipes,
                )
            )
            for name in OURS | PEERS
        }
        vectors = {name: np.array(json.loads(each.stdout.readline())) for name, each in processes.items()}
        seconds: dict[str, list[float]] = {name: [] for name in processes}
        for _ in range(rounds):
            for name, process in processes.items():
                time.sleep(0.2)  # the last one's threads may still spin
                process.stdin.write("\n")
                seconds[name].append(float(process.stdout.readline()))
    for name, own in seconds.items():
        ratios = [f"{np.median(np.divide(seconds[peer], own)):.2f} x {peer}" for peer in PEERS]
        cosine = (vectors[name] * vectors["sentence-transformers"]).sum(axis=1).min()
        rate = COUNTS[one_core] / statistics.median(own)
        print(f"{name:22} {rate:6.1f} passages/s; {', '.join(ratios)}; least cosine {cosine:.5f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", nargs="?", default=sys.executable)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--one-core", action="store_true")
    parser.add_argument("--as", dest="name", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.name:
        contend(arguments.name, arguments.one_core)
    else:
        compare(arguments.python, arguments.rounds, arguments.one_core)
