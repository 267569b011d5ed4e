"""Draws tokens, each row with its own settings and its own random numbers.

A draw is a race. Token i finishes at time E_i / p_i, where E_i is exponential noise that is hashed
from the request's seed, the position and i; the first to finish has probability p_i. So a draw does
not depend on the batch, and a small change in the logits changes it only at a near tie.

For top-p nothing is sorted. If the winner is outside the nucleus, so is every token that is no
likelier, and the race goes on among the rest. csrc/isa/sampling.h is the same method, natively.
"""

from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from ...contracts.backend import Drawn, Row
from ...kernels import extension
from .logprobs import score

_WORD = 2**32 - 1
_LONG = 2**64 - 1


class Draw(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    key: int


def sample(logits: mx.array, rows: Sequence[Row], *, native: bool) -> list[Drawn]:
    """One result per row of `logits`: each of `rows` has `draws` of them."""
    places = [(row, len(row.tokens) - row.draws + j + 1) for row in rows for j in range(row.draws)]
    logits = logits.astype(mx.float32)
    adjusted = logits
    if any(map(_needs_adjusting, rows)):
        adjusted = mx.stack([_adjust(logits[i], row, seen) for i, (row, seen) in enumerate(places)])
    draws = [_draw_for(row, seen) for row, seen in places]
    mx.eval(drawn := (extension().sample if native else race)(adjusted, draws))
    tokens = drawn.tolist()
    return [
        Drawn(token)
        if (count := row.sampling.top_logprobs) is None
        else score(logits[i : i + 1], [token], count)[0]
        for i, (token, (row, _)) in enumerate(zip(tokens, places, strict=True))
    ]


def _draw_for(row: Row, seen: int) -> Draw:
    settings = row.sampling
    position = row.start + seen - len(row.prompt.token_ids)
    key = _scramble(_scramble(settings.stream) + position) if settings.temperature else 0
    return Draw(settings.temperature, settings.top_k, settings.top_p, settings.min_p, key)


def _scramble(x: int) -> int:
    """SplitMix64's output function."""
    x = (x + 0x9E3779B97F4A7C15) & _LONG
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _LONG
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _LONG
    return x ^ x >> 31


def _needs_adjusting(row: Row) -> bool:
    return bool(row.draws and (row.sampling.penalised or row.sampling.bias or row.allowed is not None))


def _penalise(logits: mx.array, row: Row, seen: int) -> mx.array:
    settings = row.sampling
    history = np.concatenate([np.asarray(row.history[: row.start], np.int32), row.tokens[:seen]])
    if (penalty := settings.repetition_penalty) != 1:
        used = np.zeros(len(logits), np.bool_)
        used[history] = True
        repeated = logits[ids := mx.array(np.flatnonzero(used))]
        logits[ids] = mx.clip(mx.where(repeated > 0, repeated / penalty, repeated * penalty), -1e30, 1e30)
    output = history[len(row.prompt.token_ids) :]
    if len(output) and (settings.frequency_penalty or settings.presence_penalty):
        tokens, counts = np.unique(output.astype(np.int32), return_counts=True)
        penalties = (counts * settings.frequency_penalty + settings.presence_penalty).astype(np.float32)
        logits = logits.at[mx.array(tokens)].subtract(mx.array(penalties))
    return logits


def _adjust(logits: mx.array, row: Row, seen: int) -> mx.array:
    """Penalties, bias and the grammar's mask, for the token after the row's first `seen`."""
    settings = row.sampling
    if settings.penalised:
        logits = _penalise(logits, row, seen)
    if settings.bias:
        logits = logits.at[mx.array(settings.bias.tokens)].add(mx.array(settings.bias.amounts))
    if row.allowed is not None:
        bits = np.unpackbits(np.frombuffer(row.allowed, np.uint8), count=len(logits), bitorder="little")
        logits = mx.where(mx.array(bits.view(np.bool_)), logits, -mx.inf)
    return logits


def race(logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    """On stock MLX. -1 for a row whose logits are not finite."""
    peaks = logits.max(axis=-1, keepdims=True)
    tokens = logits.argmax(axis=-1).astype(mx.int32)
    if random := [index for index, draw in enumerate(draws) if draw.temperature]:
        rows = mx.array(random)
        tokens[rows] = _race_at_random((logits - peaks)[rows], [draws[index] for index in random])
    return mx.where(mx.isfinite(peaks[:, 0]), tokens, -1)


def _race_at_random(logits: mx.array, draws: list[Draw]) -> mx.array:
    def column(values: Sequence[float], dtype: mx.Dtype = mx.float32) -> mx.array:
        return mx.array(list(values), dtype)[:, None]

    temperatures, top_ks, top_ps, min_ps, keys = zip(*draws, strict=True)
    size = logits.shape[-1]
    weights = mx.exp(logits / column(temperatures))
    if most := max(k if k < size else 0 for k in top_ks):
        largest = mx.sort(mx.topk(logits, most, axis=-1), axis=-1)
        floors = mx.take_along_axis(
            largest, column([most - k if 0 < k < size else 0 for k in top_ks], mx.int32), -1
        )
        weights = mx.where(
            (logits >= floors) | column([not 0 < k < size for k in top_ks], mx.bool_), weights, 0
        )

    low, high = (
        column([key & _WORD for key in keys], mx.uint32),
        column([key >> 32 for key in keys], mx.uint32),
    )
    bits = _mix(_mix(mx.arange(size, dtype=mx.uint32) + low) ^ high)
    noise = -mx.log(((bits >> 9).astype(mx.float32) + 0.5) * 2.0**-23)
    speeds = mx.where(weights >= column(min_ps), weights / noise, 0)

    nucleus = column([p if p < 1 else mx.inf for p in top_ps]) * weights.sum(axis=-1, keepdims=True)
    winners = speeds.argmax(axis=-1, keepdims=True)
    while min(top_ps) < 1:
        likelier = weights > mx.take_along_axis(weights, winners, -1)
        above = mx.where(likelier, weights, 0).sum(axis=-1, keepdims=True)
        outside = (above >= nucleus) & (above > 0)
        if not outside.any().item():
            break
        speeds = mx.where(outside & ~likelier, 0, speeds)
        winners = speeds.argmax(axis=-1, keepdims=True)
    return winners[:, 0].astype(mx.int32)


def _mix(x: mx.array) -> mx.array:
    x = (x ^ x >> 16) * mx.array(0x7FEB352D, mx.uint32)
    x = (x ^ x >> 15) * mx.array(0x846CA68B, mx.uint32)
    return x ^ x >> 16
