"""Weights that transformers saves under names, or in a layout, that MLX's classes do not expect."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import mlx.core as mx

_NESTED_TOWERS = ("siglip_vision_model", "clip_vision_model")
_ONE_EXPERT = re.compile(r"(.*\.mlp)\.experts\.(\d+)\.(\w+_proj\.(?:weight|scales|biases))")
_BARE_TOWER = re.compile(r"\bvision_tower\.(?=embeddings|encoder|head|post_layernorm|pre_layrnorm)")


def respell(arrays: dict[str, mx.array], config: Mapping[str, Any], vision: bool) -> dict[str, mx.array]:
    if config["model_type"] == "gpt_oss":
        return dict(_as_linear_experts(name, array) for name, array in arrays.items())
    if config["model_type"] == "gpt2":
        return {name.removeprefix("transformer."): array for name, array in arrays.items()}
    if config["model_type"] == "qwen3_5_moe" and not vision:
        return with_stacked_experts(arrays)
    if (config.get("vision_config") or {}).get("model_type") in _NESTED_TOWERS:
        return {_BARE_TOWER.sub("vision_tower.vision_model.", name): array for name, array in arrays.items()}
    return arrays


def _as_linear_experts(name: str, array: mx.array) -> tuple[str, mx.array]:
    """Unquantised, gpt-oss's experts are bare arrays of (experts, inputs, outputs)."""
    if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
        return f"{name}.weight", mx.contiguous(array.swapaxes(1, 2))
    return name, array


def with_stacked_experts(arrays: dict[str, mx.array]) -> dict[str, mx.array]:
    stacks: dict[str, dict[int, mx.array]] = defaultdict(dict)
    rest = {}
    for name, array in arrays.items():
        if match := _ONE_EXPERT.fullmatch(name):
            stacks[f"{match[1]}.switch_mlp.{match[3]}"][int(match[2])] = array
        else:
            rest[name] = array
    return rest | {name: mx.stack([stack[i] for i in sorted(stack)]) for name, stack in stacks.items()}
