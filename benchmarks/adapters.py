"""Eight streams on four adapters of rank 16, against eight on the bare model.

    python adapters.py [MODEL] [--quantization q8|q4] [--rounds N]

The adapters are random, and change all seven projections of every layer.
"""

import argparse
import functools
import json
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from measuring import GREEDY, SMALL, median_ratio, seconds
from safetensors.numpy import save_file

from threaded_engine import Engine, TokenData

RANK, ADAPTERS, STREAMS = 16, 4, 8
WORKLOADS = {"decode": (1, 64), "128 tokens in, 64 out": (128, 64)}


def write_adapter(folder: Path, config: dict, seed: int) -> str:
    width, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head = config.get("head_dim", width // heads)
    queries, keys = head * heads, head * config["num_key_value_heads"]
    shapes = {
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    rng, halves = np.random.default_rng(seed), {}
    for layer in range(config["num_hidden_layers"]):
        for module, (outputs, inputs) in shapes.items():
            for half, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
                name = f"base_model.model.model.layers.{layer}.{module}.lora_{half}.weight"
                halves[name] = rng.standard_normal(shape, np.float32) * 0.02
    folder.mkdir()
    save_file(halves, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": RANK, "lora_alpha": 16})
    )
    return str(folder)


def run(engine: Engine, adapters: list[str | None], prompt_tokens: int, max_tokens: int) -> float:
    def generate(stream: int) -> None:
        prompt, adapter = TokenData([100 + stream] * prompt_tokens), adapters[stream % len(adapters)]
        engine.generate(prompt, adapter=adapter, max_tokens=max_tokens, **GREEDY)

    with ThreadPoolExecutor(STREAMS) as pool:
        return seconds(lambda: list(pool.map(generate, range(STREAMS))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default=SMALL, help="the Hub id of a model shaped like Llama")
    parser.add_argument("--quantization")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    config = json.loads(Path(hf_hub_download(args.model, "config.json")).read_text())
    # Either would favour the answers that happen to repeat themselves.
    plain = {"speculative_mode": "disable", "prefix_cache_mode": "disable"}
    with (
        tempfile.TemporaryDirectory() as home,
        Engine(args.model, quantization=args.quantization, **plain) as engine,
    ):
        adapters = {f"lora{n}": write_adapter(Path(home, str(n)), config, n) for n in range(ADAPTERS)}
        began = time.perf_counter()
        engine.update(adapters=adapters)
        print(f"adding {ADAPTERS} adapters took {time.perf_counter() - began:.2f} s")
        for name, sizes in WORKLOADS.items():
            timers = [functools.partial(run, engine, names, *sizes) for names in ([None], list(adapters))]
            print(f"{name:24}{median_ratio(*timers, args.rounds):.0%} of the bare throughput", flush=True)


if __name__ == "__main__":
    main()
