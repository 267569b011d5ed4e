"""Finds a model's files and checks them, without reading a weight. Runs on any thread."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ...contracts.backend import Checkpoint
from ...errors import ConfigError
from .download import locate
from .folder import read_headers, read_json, weight_files
from .libraries import mlx_lm_utils, mlx_vlm_utils

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
_UNSTATED_CONTEXT = 32768  # state-space models name no limit
_CROSS_ATTENDING = ("mllama", "florence2")


@dataclass(frozen=True, eq=False)
class MlxCheckpoint(Checkpoint):
    config: Mapping[str, Any] = field(default_factory=dict)  # with text_config's keys on top
    file_bytes: int = 0
    matrix_elements: int = 0


def fetch(model: str) -> MlxCheckpoint:
    folder = locate(model)
    if not (folder / "config.json").is_file():
        raise ConfigError(f"{model} has no config.json, so it is not a model that MLX reads")
    config = read_json(folder / "config.json")
    shapes = read_headers(model, folder)
    has_tower = any(word in name for name in shapes for word in ("vision", "visual", "image"))
    vision = bool(config.get("vision_config")) and has_tower
    _check_architecture(model, config, vision)
    text_config = {**config, **(config.get("text_config") or config.get("llm_config") or {})}
    generation = (
        read_json(folder / "generation_config.json") if (folder / "generation_config.json").exists() else {}
    )
    tokenizer = _load_tokenizer(model, folder)
    end_tokens = [source.get("eos_token_id") for source in (generation, config, text_config)]
    vocab_size = text_config.get("vocab_size") or max(
        (shape[0] for name, shape in shapes.items() if "embed_tokens" in name), default=len(tokenizer)
    )
    legacy_template = folder / "chat_template.json"
    template = (
        read_json(legacy_template).get("chat_template") if vision and legacy_template.exists() else None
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
        file_bytes=sum(path.stat().st_size for path in weight_files(folder)),
        matrix_elements=sum(math.prod(shape) for shape in shapes.values() if len(shape) > 1),
    )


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


def _flatten(values: list[Any]) -> list[int]:
    return [
        t for value in values for t in (value if isinstance(value, list) else [value]) if isinstance(t, int)
    ]
