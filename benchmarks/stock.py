"""The stock path against mlx-lm's BatchGenerator, on a model so deep and thin that only the cost of a
step shows: its operations, and the host's time."""

import io
import json
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import contenders
import mlx.core as mx
from measuring import median_ratio
from mlx.utils import tree_flatten
from mlx_lm.models import llama
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 28,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "rms_norm_eps": 1e-5,
    "vocab_size": 256,
    "max_position_embeddings": 4096,
}
NEW_TOKENS = 64


def build(folder: Path) -> None:
    weights = tree_flatten(llama.Model(llama.ModelArgs.from_dict(CONFIG)).parameters(), destination={})
    mx.save_safetensors(str(folder / "model.safetensors"), dict(weights))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    words = Tokenizer(models.BPE({chr(0x4E00 + token): token for token in range(256)}, []))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token=chr(0x4E00)).save_pretrained(folder)


def prompts(count: int) -> list[list[int]]:
    return [random.choices(range(1, 256), k=random.randint(8, 24)) for _ in range(count)]


def operations(generate: contenders.Generate, count: int) -> int:
    """In the graphs of one more decode step."""
    launch, found = mx.async_eval, []

    def counting(*trees: object) -> None:
        arrays = [leaf for _, leaf in tree_flatten(list(trees)) if isinstance(leaf, mx.array)]
        mx.export_to_dot(graph := io.StringIO(), *arrays)
        found.append(graph.getvalue().count("rectangle"))
        launch(*trees)

    mx.async_eval = counting  # type: ignore[assignment]
    try:
        generate(prompts(count), 12)
    finally:
        mx.async_eval = launch
    return max((each for each in found if each > 1000), key=found.count)


def race(ours: contenders.Generate, theirs: contenders.Generate, count: int, rounds: int) -> None:
    batch, cpu = prompts(count), {ours: [], theirs: []}  # type: ignore[var-annotated]

    def seconds(generate: contenders.Generate) -> float:
        began, used = time.perf_counter(), time.process_time()
        generate(batch, NEW_TOKENS)
        cpu[generate].append(1000 * (time.process_time() - used) / NEW_TOKENS)
        return time.perf_counter() - began

    ratio = median_ratio(lambda: seconds(theirs), lambda: seconds(ours), rounds)
    print(
        f"{count:3} streams: x{ratio:.2f}; CPU ms a step {min(cpu[ours]):.1f} / {min(cpu[theirs]):.1f};",
        f"operations {operations(ours, count)} / {operations(theirs, count)}",
        flush=True,
    )


def main() -> None:
    os.environ["THREADED_ENGINE_ISA"] = "stock"
    with tempfile.TemporaryDirectory() as folder:
        build(Path(folder))
        with (
            contenders.engine(folder, "bf16", "auto", 32) as ours,
            contenders.batch_generator(folder, "bf16") as theirs,
        ):
            for generate in (ours, theirs):
                generate(prompts(2), 4)
            for count in (1, 8, 32):
                race(ours, theirs, count, int(sys.argv[1]) if sys.argv[1:] else 5)


if __name__ == "__main__":
    main()
