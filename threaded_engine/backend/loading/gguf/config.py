"""A GGUF file's settings as the config.json that transformers would have written."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from ....errors import ConfigError
from .tensors import Tensor

_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
}
_GEMMA_27B_LAYERS = 62
_SIZE = re.compile(r"[._](count|count_kv|length|size|rank|kernel|interval)$")
_MAY_BE_ZERO = re.compile("expert|feed_forward")
# Each changes the arithmetic in a way that these families' classes cannot, unless it has this value.
_ONLY = {
    "attention.causal": True,
    "pooling_type": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
    "prism.hadamard.version": None,
}

Config = dict[str, Any]


class _Settings(dict[str, Any]):
    """The architecture's own, without its name before each key."""

    def __init__(self, model: str, settings: Mapping[str, Any]) -> None:
        self.model, self.prefix = model, f"{settings['general.architecture']}."
        self._names = {name.removeprefix(self.prefix): name for name in settings}
        super().__init__({key: settings[name] for key, name in self._names.items()})

    def __missing__(self, key: str) -> Any:
        raise ConfigError(f"{self.model} lacks the setting {self.prefix}{key}")

    def refusal(self, key: str) -> ConfigError:
        return ConfigError(f"{self.model} has {self._names[key]} = {self[key]!r}, which is not supported")

    def check(self) -> None:
        for key, value in self.items():
            is_size = self._names[key].startswith(self.prefix) and _SIZE.search(key)
            least = 0 if _MAY_BE_ZERO.search(key) else 1
            if value != _ONLY.get(key, value) or (is_size and (not isinstance(value, int) or value < least)):
                raise self.refusal(key)


def check_architecture(model: str, architecture: object) -> None:
    if architecture not in _FAMILIES:
        raise ConfigError(
            f"{model} is a GGUF file of the architecture {architecture!r}; those that can be read are "
            f"{', '.join(_FAMILIES)}. Use the model's safetensors instead"
        )


def config_of(model: str, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Config:
    own = _Settings(model, settings)
    if "token_embd.weight" not in tensors:
        raise ConfigError(f"{model} has no token_embd.weight, so it is not a whole model")
    own.check()
    heads = own["attention.head_count"]
    config = {
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "hidden_size": own["embedding_length"],
        "num_hidden_layers": _layer_count(own, tensors),
        "intermediate_size": own.get("feed_forward_length") or own["expert_feed_forward_length"],
        "num_attention_heads": heads,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "head_dim": own.get("attention.key_length") or own["embedding_length"] // heads,
        "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
        "max_position_embeddings": own["context_length"],
        "rope_theta": own.get("rope.freq_base", 10000.0),
        "rope_scaling": _rope_scaling(own, tensors),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
    }
    config["model_type"], particular = _FAMILIES[settings["general.architecture"]]
    config |= particular(own, config)
    if config["model_type"] == "llama":
        config["mlp_bias"] = "blk.0.ffn_up.bias" in tensors
    if (
        "partial_rotary_factor" not in config
        and own.get("rope.dimension_count", config["head_dim"]) != config["head_dim"]
    ):
        raise own.refusal("rope.dimension_count")
    return config


def generation_config_of(settings: Mapping[str, Any]) -> Config:
    found = {name: settings.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return {name: round(value, 6) for name, value in found.items() if value is not None}


def _layer_count(own: _Settings, tensors: Mapping[str, Tensor]) -> int:
    """Without those of a draft head."""
    blocks = own["block_count"]
    layers = blocks - own.get("nextn_predict_layers", 0)
    last = max((int(found[1]) for name in tensors if (found := re.match(r"blk\.(\d+)\.", name))), default=-1)
    if not layers <= last + 1 <= blocks:
        raise ConfigError(f"{own.model} has {own.prefix}block_count = {blocks}, but its last is blk.{last}")
    return layers


def _rope_scaling(own: _Settings, tensors: Mapping[str, Tensor]) -> Config | None:
    kind = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1
    if kind not in ("none", "linear", "yarn"):
        raise own.refusal("rope.scaling.type")
    if "rope_freqs.weight" in tensors:
        # Llama 3's rule is stored as its result, a factor for each frequency. That is what LongRoPE takes.
        factors, length = tensors["rope_freqs.weight"].floats().tolist(), own["context_length"]
        given = {"long_factor": factors, "short_factor": factors, "original_max_position_embeddings": length}
        return {"rope_type": "longrope", "factor": 1.0, **given}
    if kind == "none" or factor == 1:
        return None
    yarn = {name: own[f"rope.scaling.{key}"] for key, name in _YARN.items() if f"rope.scaling.{key}" in own}
    return {"rope_type": kind, "factor": factor, **(yarn if kind == "yarn" else {})}


def _dense(own: _Settings, config: Config) -> Config:
    if own.get("expert_count"):
        raise own.refusal("expert_count")
    return {}


def _experts(own: _Settings, config: Config) -> Config:
    return {
        "num_experts": own["expert_count"],
        "num_experts_per_tok": own["expert_used_count"],
        "moe_intermediate_size": own["expert_feed_forward_length"],
        "norm_topk_prob": True,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
    }


def _gemma3(own: _Settings, config: Config) -> Config:
    # The file does not say how attention is scaled. Only the largest model departs from the usual.
    largest = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
    return _windows(own, config, 6) | {
        "query_pre_attn_scalar": config["hidden_size"] // config["num_attention_heads"]
        if largest
        else config["head_dim"],
        "rope_local_base_freq": own.get("rope.freq_base_swa", 10000.0),
        "final_logit_softcapping": own.get("final_logit_softcapping") or None,
    }


def _gpt_oss(own: _Settings, config: Config) -> Config:
    return _windows(own, config, 2) | {
        "num_local_experts": own["expert_count"],
        "num_experts_per_tok": own["expert_used_count"],
        "intermediate_size": own["expert_feed_forward_length"],
        "rope_scaling": config["rope_scaling"] and {"truncate": False} | config["rope_scaling"],
    }


def _qwen35(own: _Settings, config: Config) -> Config:
    recurrent = own.get("attention.recurrent_layers") or own.get("full_attention_interval", 4)
    return {
        "layer_types": _layer_types(config, "linear_attention", recurrent),
        "partial_rotary_factor": own["rope.dimension_count"] / config["head_dim"],
        "linear_conv_kernel_dim": own["ssm.conv_kernel"],
        "linear_key_head_dim": own["ssm.state_size"],
        "linear_num_key_heads": own["ssm.group_count"],
        "linear_num_value_heads": own["ssm.time_step_rank"],
        "linear_value_head_dim": own["ssm.inner_size"] // own["ssm.time_step_rank"],
    }


def _qwen35_experts(own: _Settings, config: Config) -> Config:
    shared = {"shared_expert_intermediate_size": own["expert_shared_feed_forward_length"]}
    return _qwen35(own, config) | _experts(own, config) | shared


def _windows(own: _Settings, config: Config, usual_period: int) -> Config:
    window = own.get("attention.sliding_window")
    sliding = own.get("attention.sliding_window_pattern", usual_period) if window else 1
    return {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": _layer_types(config, "sliding_attention", sliding),
    }


def _layer_types(config: Config, kind: str, where: int | list[bool]) -> list[str]:
    """`where` says so for each layer, or is the period of the layers of full attention."""
    layers = range(config["num_hidden_layers"])
    flags = where if isinstance(where, list) else [(layer + 1) % where != 0 for layer in layers]
    return [kind if flags[layer] else "full_attention" for layer in layers]


_FAMILIES: dict[str, tuple[str, Callable[[_Settings, Config], Config]]] = {
    "llama": ("llama", _dense),
    "qwen2": ("qwen2", _dense),
    "qwen3": ("qwen3", _dense),
    "qwen3moe": ("qwen3_moe", _experts),
    "qwen35": ("qwen3_5_text", _qwen35),
    "qwen35moe": ("qwen3_5_moe_text", _qwen35_experts),
    "gemma3": ("gemma3_text", _gemma3),
    "gpt-oss": ("gpt_oss", _gpt_oss),
}
