"""Recognises a Llama-shaped decoder from its structure, and builds the fused version of it.

Structure cannot show all that a model's Python does, so the probe then checks that the fused
decoder gives the model's own logits.
"""

import inspect
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from . import extension
from .functions import rope_periods
from .layers import PackedEmbedding, PackedLinear
from .routing import routed

_BLOCK = {"self_attn", "mlp", "input_layernorm", "post_attention_layernorm"}
_ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj", "rope"}
_MLP = {"gate_proj", "up_proj", "down_proj"}
# Others change with the position, beyond where a probe looks.
_STEADY_ROPES = ("RoPE", "Llama3RoPE")


class _Unfusable(Exception):
    pass


def fuse(language_model: nn.Module) -> tuple[Any, PackedEmbedding] | None:
    """The fused decoder, and the embedding that feeds it."""
    body = language_model.get("model", language_model)
    try:
        _require(set(body.keys()) >= {"embed_tokens", "layers", "norm"})
        head, embedding = language_model.get("lm_head", body.embed_tokens), body.embed_tokens
        _require(isinstance(head, PackedLinear) and type(embedding) is PackedEmbedding)
        layers = [_layer(block) for block in body.layers]
        attention = body.layers[0].self_attn
        head_dim = attention.q_proj.matrix.outputs // attention.n_heads
        rope = _rope_of(attention.rope, head_dim)
        return extension().Decoder(
            layers, _norm(body.norm), head.matrix, head_dim, attention.scale, *rope
        ), embedding
    except (_Unfusable, AttributeError, ValueError):
        return None


def _require(condition: object) -> None:
    if not condition:
        raise _Unfusable


def _has_parts(module: nn.Module, names: set[str], optional: tuple[str, ...] = ()) -> bool:
    return {name for name, part in module.items() if isinstance(part, nn.Module | mx.array)} - set(
        optional
    ) == names


def _layer(block: nn.Module) -> Any:
    _require(_has_parts(block, _BLOCK))
    attention, mlp = block.self_attn, block.mlp
    _require(_has_parts(attention, _ATTENTION, ("q_norm", "k_norm")) and _has_parts(mlp, _MLP))
    _require(type(attention.rope).__name__ in _STEADY_ROPES)
    _require(list(inspect.signature(attention.__call__).parameters) == ["x", "mask", "cache"])
    return extension().Layer(
        attention_norm=_norm(block.input_layernorm),
        mlp_norm=_norm(block.post_attention_layernorm),
        query_norm=_norm(attention.q_norm) if "q_norm" in attention else None,
        key_norm=_norm(attention.k_norm) if "k_norm" in attention else None,
        query=_matrix(attention.q_proj),
        key=_matrix(attention.k_proj),
        value=_matrix(attention.v_proj),
        output=_matrix(attention.o_proj),
        gate=_matrix(mlp.gate_proj),
        up=_matrix(mlp.up_proj),
        down=_matrix(mlp.down_proj),
    )


def _matrix(module: nn.Module) -> Any:
    _require(type(module) is PackedLinear)
    return module.matrix


def _norm(module: nn.Module) -> Any:
    _require(type(module) is nn.RMSNorm)
    return extension().Norm(module.weight, module.eps)


def _rope_of(rope: nn.Module, head_dim: int) -> tuple[mx.array, bool, float]:
    """What the module passes to mx.fast.rope."""

    def record(stock: Any, x: mx.array, dims: int, **given: Any) -> tuple[mx.array, bool, float]:
        periods = rope_periods(dims, given["base"]) if given.get("freqs") is None else given["freqs"]
        return periods, bool(given["traditional"]), given["scale"]

    with routed({"rope": record}):
        return rope(mx.zeros((1, 1, 1, head_dim)))
