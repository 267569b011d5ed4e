"""From a config.json, in any spelling, to what a model class of MLX reads."""

import copy
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ....errors import ConfigError
from . import layers, misread, rope, unread
from .standard import Standard, standardise

_CONTEXT_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "model_max_length")
_UNSTATED_CONTEXT = 32768  # state-space models name no limit
_TEXT_KEYS = ("text_config", "llm_config")
_FLAT_FAMILIES = ("qwen2_vl", "qwen2_5_vl")  # their classes look for the language model's keys at the top
_ALSO_AT_THE_TOP = ("vocab_size", "eos_token_id")
_ALSO_IN_THE_TEXT = ("mm_tokens_per_image",)
_TEXT_HALVES = ("qwen3_5_text", "qwen3_5_moe_text")
# What their image encoders must be called; transformers 5 saves "..._vision".
_TOWER_TYPES = {kind: kind for kind in (*_FLAT_FAMILIES, "qwen3_vl", "qwen3_vl_moe")} | {
    "kimi_k25": "moonvit"
}
_TIED = "tie_word_embeddings"
_HEAD = re.compile(r"lm_head|embed_out|(^|model\.)output\.weight")


@dataclass(frozen=True)
class Translation:
    config: Mapping[str, Any]  # for the model class
    text: Mapping[str, Any]  # the same, with the language model's keys on top
    ropes: Mapping[str, rope.Rope]  # by the type of layer; under "" if all layers have the same
    reads: Collection[str]  # the names that the model class reads
    context_length: int
    notices: list[str]  # where the model may differ from its publisher's, for the log


def translate(
    model: str, written: Mapping[str, Any], reads: Collection[str], weights: Collection[str]
) -> Translation:
    """`reads` has the names that the model class reads, and `weights` the names of the weights.

    Refuses what that class would get wrong."""
    try:
        return _translate(copy.deepcopy(dict(written)), reads, weights)
    except unread.Unsupported as error:
        raise ConfigError(
            f"{model} has {error} in config.json, which MLX's {written['model_type']} cannot honour"
        ) from None


def mlx_type(model_type: str) -> str:
    """transformers saves the language model of some vision models under a type of its own."""
    return model_type.removesuffix("_text") if model_type in _TEXT_HALVES else model_type


def _translate(config: dict[str, Any], reads: Collection[str], weights: Collection[str]) -> Translation:
    part = next((key for key in _TEXT_KEYS if config.get(key)), None)
    text = config[part] if part else config
    rope.merge_spellings(text)
    standard = standardise(config, text)
    _settle_tying(config, text, weights)
    ropes = _respell(text, standard, reads)
    _respell_outer(config, text)
    notices = unread.check(standard, reads) + rope.check(ropes, standard, reads) + misread.check(config, text)
    flat = config | text
    context = max(next(filter(None, map(flat.get, _CONTEXT_KEYS)), _UNSTATED_CONTEXT), rope.reach(ropes))
    if (window := layers.ignored_window(text, standard, reads)) and window < context:
        notices.append(f"MLX does not slide its sliding_window, so its context ends at {window} tokens")
        context = window
    return Translation(config, flat, ropes, reads, context, notices)


def _respell(text: dict[str, Any], standard: Standard, reads: Collection[str]) -> dict[str, rope.Rope]:
    """Adds every spelling of each key, since a model class takes the one that it knows."""
    ropes = rope.read(text, standard.values)
    rope.write(text, ropes, reads)
    for key, value in standard.values.items():
        text.setdefault(key, value)
    if isinstance(heads := text.get("num_attention_heads"), int) and "hidden_size" in text:
        if standard.values and "qk_rope_head_dim" not in text and text.get("head_dim") is None:
            text["head_dim"] = text["hidden_size"] // heads
        text.setdefault("block_dim", text["hidden_size"])
    if "n_positions" in text:
        text.setdefault("n_ctx", text["n_positions"])
    layers.respell(text, reads)
    return ropes


def _respell_outer(config: dict[str, Any], text: dict[str, Any]) -> None:
    kind = config["model_type"]
    if kind in _FLAT_FAMILIES:
        config |= text
    config |= {key: text[key] for key in _ALSO_AT_THE_TOP if key in text and key not in config}
    text |= {key: config[key] for key in _ALSO_IN_THE_TEXT if key in config and key not in text}
    config["model_type"] = mlx_type(kind)
    if tower := config.get("vision_config"):
        if kind in _TOWER_TYPES:
            tower["model_type"] = _TOWER_TYPES[kind]
        if base := (tower.get("rope_parameters") or {}).get("rope_theta"):
            tower["rope_theta"] = base


def _settle_tying(config: dict[str, Any], text: dict[str, Any], weights: Collection[str]) -> None:
    """The weights tell, if the key's two levels disagree or it stands nowhere: defaults for it differ."""
    stated = {text.get(_TIED), config.get(_TIED)} - {None}
    text[_TIED] = config[_TIED] = stated.pop() if len(stated) == 1 else not any(map(_HEAD.search, weights))
