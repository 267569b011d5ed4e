"""Finds a model's files and checks them, without reading a weight. Runs on any thread."""

import contextlib
import functools
import importlib
import json
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ...config.settings import Footprint
from ...contracts.backend import Checkpoint, ToolFormat
from ...errors import ConfigError, describe
from .libraries import mlx_lm_utils, mlx_vlm_utils

_WANTED = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]
_UNWANTED = ["onnx/*", "original/*", "runs/*", "consolidated*"]
_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
_UNSTATED_CONTEXT = 32768  # state-space models name no limit
_KV_ITEM_BYTES = 2
_CROSS_ATTENDING = ("mllama", "florence2")


@dataclass(frozen=True, eq=False)
class MlxCheckpoint(Checkpoint):
    config: Mapping[str, Any] = field(default_factory=dict)  # with text_config's keys on top
    file_bytes: int = 0
    matrix_elements: int = 0


def fetch(model: str) -> MlxCheckpoint:
    folder = _locate(model)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{model} has no config.json, so it is not a model that MLX reads")
    config = _read_json(folder / "config.json")
    shapes = _read_headers(model, folder)
    has_tower = any(word in name for name in shapes for word in ("vision", "visual", "image"))
    vision = bool(config.get("vision_config")) and has_tower
    _check_architecture(model, config, vision)
    text_config = {**config, **(config.get("text_config") or config.get("llm_config") or {})}
    generation = (
        _read_json(folder / "generation_config.json") if (folder / "generation_config.json").exists() else {}
    )
    tokenizer = _load_tokenizer(model, folder)
    end_tokens = [source.get("eos_token_id") for source in (generation, config, text_config)]
    vocab_size = text_config.get("vocab_size") or max(
        (shape[0] for name, shape in shapes.items() if "embed_tokens" in name), default=len(tokenizer)
    )
    legacy_template = folder / "chat_template.json"
    template = (
        _read_json(legacy_template).get("chat_template") if vision and legacy_template.exists() else None
    )
    return MlxCheckpoint(
        name=model,
        folder=folder,
        vocab_size=vocab_size,
        context_length=next(filter(None, map(text_config.get, _CONTEXT_KEYS)), _UNSTATED_CONTEXT),
        generation_config=generation,
        eos_token_ids=frozenset(
            t for t in _flatten([*end_tokens, tokenizer.eos_token_id]) if 0 <= t < vocab_size
        ),
        tokenizer=tokenizer,
        chat_template=template or tokenizer.chat_template,
        vision=vision,
        config=text_config,
        file_bytes=sum(path.stat().st_size for path in _weight_files(folder)),
        matrix_elements=sum(math.prod(shape) for shape in shapes.values() if len(shape) > 1),
    )


def estimate(checkpoint: MlxCheckpoint, quantization: str | None) -> Footprint:
    """From the headers and config.json alone. A loaded model measures itself."""
    config, weight_bytes = checkpoint.config, checkpoint.file_bytes
    if quantization and (stored := config.get("quantization") or config.get("quantization_config")):
        if f"q{stored.get('bits')}" != quantization:
            raise ConfigError(f"{checkpoint.name} is quantised already, in another way; remove quantization")
    elif quantization:
        weight_bytes = int(checkpoint.matrix_elements * (int(quantization[1]) + 0.5) / 8)
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    head_dim = config.get("head_dim") or (config.get("hidden_size") or config.get("n_embd") or 0) // heads
    key_heads = config.get("num_key_value_heads") or heads
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 0
    key_heads = max(key_heads) if isinstance(key_heads, list) else key_heads
    return Footprint(weight_bytes, 2 * layers * key_heads * head_dim * _KV_ITEM_BYTES)


def tool_format(checkpoint: Checkpoint, template: str) -> ToolFormat | None:
    """The parser that mlx-lm ships for this template, if any."""
    mlx_lm_utils()
    from mlx_lm.tokenizer_utils import _infer_tool_parser

    tokenizer = checkpoint.tokenizer
    described = SimpleNamespace(chat_template=template, get_vocab=functools.cache(tokenizer.get_added_vocab))
    name = tokenizer.init_kwargs.get("tool_parser_type") or _infer_tool_parser(described)
    if name is None:
        return None
    parser = importlib.import_module(f"mlx_lm.tool_parsers.{name}")
    return ToolFormat(parser.tool_call_start, parser.tool_call_end, parser.parse_tool_call)


def _locate(model: str) -> Path:
    path = Path(os.path.expanduser(model))
    if os.path.isdir(path):
        return path.absolute()
    if os.path.exists(path):
        raise ConfigError(f"the model {model} is a file; give the folder that holds config.json")
    if model.startswith((".", "/", "~")) or model.count("/") > 1 or "\\" in model:
        raise ConfigError(f"the model folder {model} does not exist")
    from huggingface_hub import snapshot_download

    download = functools.partial(snapshot_download, model, allow_patterns=_WANTED, ignore_patterns=_UNWANTED)
    # A complete copy in the cache is used as it is: no network, and no model that changes unasked.
    with contextlib.suppress(OSError, ValueError):
        cached = Path(str(download(local_files_only=True)))
        has_tokenizer = any(cached.glob("tokenizer*"))
        if (
            (cached / "config.json").exists()
            and has_tokenizer
            and _weight_files(cached)
            and not _missing_shards(cached)
        ):
            return cached
    try:
        return Path(str(download()))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"the model {model} is not a folder, and cannot be downloaded from Hugging Face: "
            f"{describe(error)[:200]}"
        ) from None


def _weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("*.safetensors"))


def _missing_shards(folder: Path) -> list[str]:
    index = folder / "model.safetensors.index.json"
    listed = set(_read_json(index).get("weight_map", {}).values()) if index.exists() else set()
    present = {path.name for path in _weight_files(folder)}
    # Converted models often carry the index of the model that they were made from.
    return sorted(listed - present) if listed & present else []


def _read_headers(model: str, folder: Path) -> dict[str, list[int]]:
    from safetensors import SafetensorError, safe_open

    if not _weight_files(folder):
        raise ConfigError(f"{model} has no .safetensors weights; convert it with mlx_lm.convert")
    if missing := _missing_shards(folder):
        raise ConfigError(f"{model} lacks the weights file {missing[0]}")
    shapes: dict[str, list[int]] = {}
    for path in _weight_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise ConfigError(
                f"the weights file {path} is truncated or corrupt ({error}); fetch it again"
            ) from None
    return shapes


def _check_architecture(model: str, config: dict[str, Any], vision: bool) -> None:
    kind = config.get("model_type")
    text_config = config.get("text_config") or {}
    crosses = any(
        part.get("is_encoder_decoder") or part.get("cross_attention_layers") for part in (config, text_config)
    )
    if kind in _CROSS_ATTENDING or crosses:
        raise ConfigError(
            f"{model} is a {kind} model, whose inputs go through cross-attention: not supported"
        )
    if kind == "paligemma":
        raise ConfigError(
            f"{model} is a paligemma model, which attends both ways over its prompt: not supported"
        )
    if config.get("model_file"):
        raise ConfigError(f"{model} needs its own code ({config['model_file']}), which the engine never runs")
    try:
        mlx_vlm_utils().get_model_and_args(config) if vision else mlx_lm_utils()._get_classes(config)
    except (ValueError, KeyError, ImportError, SystemExit):  # olmo's module exits without its dependency
        library = "mlx-vlm" if vision else "mlx-lm"
        raise ConfigError(f"{model} has the model_type {kind!r}, which {library} cannot run here") from None


def _load_tokenizer(model: str, folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig

    if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise ConfigError(f"{model} has no tokenizer.json")
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception:  # noqa: BLE001 - transformers validates config.json, in ways that MLX does not need
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, config=PreTrainedConfig())
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(
            f"{model} has a tokenizer that the tokenizers library cannot run; add a tokenizer.json"
        )
    return tokenizer


def _read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read {path}: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{path} must hold a JSON object")
    return value


def _flatten(values: list[Any]) -> list[int]:
    return [
        t for value in values for t in (value if isinstance(value, list) else [value]) if isinstance(t, int)
    ]
