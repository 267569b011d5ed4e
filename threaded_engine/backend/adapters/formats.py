"""What the configs and the names of weights mean, in PEFT's format and in mlx-lm's."""

import math
import re
from collections.abc import Mapping
from typing import Any, Protocol

from ...errors import ConfigError

# PEFT's options that change what a LoRA computes.
_VARIANTS = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules",
    "trainable_token_indices": "trained tokens",
    "lora_bias": "biases",
    "layer_replication": "repeated layers",
    "alora_invocation_tokens": "Activated LoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "arrow_config": "Arrow",
    "kasa_config": "KaSA",
    "target_parameters": "bare parameters",
}
# These take their start out of the base's weights, so the adapter fits only a base that lacks it.
_CHANGE_THE_BASE = ("pissa", "olora", "corda", "lora_ga", "astra")
MERGE_IT = "merge it into the model, and serve that"


class Format(Protocol):
    """Making one refuses a config that cannot be honoured."""

    weights_file: str
    # Whether it was trained on MLX's own classes: its halves are stored transposed, and an update to
    # an embedding also reaches a head that is tied to it.
    from_mlx: bool
    base: object  # the model that it says it was trained on

    def half(self, weight: str) -> tuple[str, str] | None:
        """The module, and "a" or "b". None for a weight that changes nothing."""

    def scale(self, module: str, rank: int) -> float: ...


def format_of(config: Mapping[str, Any]) -> Format:
    if "peft_type" in config:
        return Peft(config)
    if "lora_parameters" in config or "fine_tune_type" in config:
        return MlxLm(config)
    raise ConfigError("its adapter_config.json has neither PEFT's peft_type nor mlx-lm's lora_parameters")


class Peft:
    weights_file, from_mlx = "adapter_model.safetensors", False
    _HALF = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_(?:embedding_)?([AB])(?:\.default)?(?:\.weight)?")

    def __init__(self, config: Mapping[str, Any]) -> None:
        if config["peft_type"] != "LORA":
            raise ConfigError(f"its peft_type is {config['peft_type']!r}, and only LORA is supported")
        for key, feature in _VARIANTS.items():
            if config.get(key):
                raise ConfigError(f"it uses {feature} ({key}: {config[key]}): not supported; {MERGE_IT}")
        if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGE_THE_BASE):
            raise ConfigError(
                f"its init_lora_weights is {start!r}, which changes the base; save it as a plain LoRA, with "
                "PEFT's path_initial_model_for_weight_conversion"
            )
        self.base, self._config = config.get("base_model_name_or_path"), config

    def half(self, weight: str) -> tuple[str, str] | None:
        if match := self._HALF.fullmatch(weight):
            return match[1], match[2].lower()
        if weight.endswith(".base_layer.weight"):  # a frozen copy, saved beside an adapted embedding
            return None
        raise _not_a_half(weight)

    def scale(self, module: str, rank: int) -> float:
        stated = self._setting(module, "rank_pattern", "r")
        _check_rank(module, rank, stated)
        alpha = self._setting(module, "alpha_pattern", "lora_alpha")
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def _setting(self, module: str, patterns: str, default: str) -> float:
        try:
            for pattern, value in (self._config.get(patterns) or {}).items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return _number(patterns, value)
        except (re.error, AttributeError) as error:
            raise ConfigError(f"its {patterns} must map regular expressions to numbers: {error}") from None
        return _number(default, self._config.get(default, 8))


class MlxLm:
    weights_file, from_mlx = "adapters.safetensors", True

    def __init__(self, config: Mapping[str, Any]) -> None:
        if (kind := config.get("fine_tune_type", "lora")) != "lora":
            raise ConfigError(f"its fine_tune_type is {kind!r}, and only lora is supported; {MERGE_IT}")
        if not isinstance(parameters := config.get("lora_parameters"), dict):
            raise ConfigError("its lora_parameters must be an object with rank and scale")
        self._rank, self._scale = (_number(key, parameters.get(key)) for key in ("rank", "scale"))
        self.base = config.get("model")

    def half(self, weight: str) -> tuple[str, str]:
        if not weight.endswith((".lora_a", ".lora_b")):
            raise _not_a_half(weight)
        return weight.rpartition(".")[0], weight[-1]

    def scale(self, module: str, rank: int) -> float:
        _check_rank(module, rank, self._rank)
        return self._scale


def _not_a_half(weight: str) -> ConfigError:
    return ConfigError(f"it replaces {weight}, and only low-rank updates are supported; {MERGE_IT}")


def _check_rank(module: str, rank: int, stated: float) -> None:
    if rank != stated:
        raise ConfigError(f"its weights for {module} have rank {rank}, but adapter_config.json says {stated}")


def _number(key: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not abs(value) < 1e30:
        raise ConfigError(f"its {key} must be a number, not {value!r}")
    return value
