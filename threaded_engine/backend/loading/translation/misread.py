"""The keys of a config that its model class reads, and then computes otherwise than transformers."""

from collections.abc import Mapping
from typing import Any

from .rope import Rope
from .unread import Unsupported


def check(config: Mapping[str, Any], text: Mapping[str, Any]) -> list[str]:
    """Refuses what is wrong. Returns a notice where the publisher may have meant either."""
    kinds = (config["model_type"], text.get("model_type"))
    if "gpt_bigcode" in kinds and not text.get("multi_query", True):
        raise Unsupported("multi_query = False")
    if "jamba" in kinds and text.get("num_experts", 1) > 1:
        return ["MLX normalises the weights of the chosen experts, and transformers does not"]
    if "cohere2_vision" in kinds and text.get("logit_scale") != 1:
        return ["MLX multiplies the logits by logit_scale, and transformers does not"]
    if "mistral_large4" in kinds:
        return _check_yarn_without_gain(text.get("rope_parameters") or {})
    return []


def _check_yarn_without_gain(rope: Rope) -> list[str]:
    """For a class that takes every factor for YaRN's, and changes only the frequencies."""
    kind, stretches = rope.get("rope_type", "default"), rope.get("factor", 1) != 1
    if kind == "default":  # mlx-vlm makes a factor without a type from Mistral's params.json
        return ["MLX takes its rope's factor for YaRN's, and transformers ignores it"] if stretches else []
    if not stretches and rope.get("attention_factor", 1) == 1:
        return []
    if kind != "yarn":
        raise Unsupported(f"a rope of type {kind!r}")
    if rope.get("attention_factor") != 1:
        raise Unsupported("YaRN without attention_factor = 1")
    if rope.get("mscale_all_dim"):
        raise Unsupported("YaRN with mscale_all_dim")
    if not rope.get("truncate", True):
        raise Unsupported("YaRN with truncate = False")
    return []
