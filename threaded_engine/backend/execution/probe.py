"""Finds at load the fastest way to run a model that gives the model's own logits.

fused    one native operation for the whole step
ragged   any mix of prompt chunks, drafts and decodes in one pass
decode   single tokens share a pass; longer runs take one each (recurrent layers)
single   one sequence per pass
"""

import mlx.core as mx

from ...config.settings import Footprint
from ...contracts.backend import Sliced, Traits
from ...errors import EngineError
from ..loading import weights
from ..state.batch_views import kind, leaves
from ..state.slots import Slot
from .forward import Forward, GeneralForward, state_arrays
from .fused import try_fused
from .network import Network
from .trial import Trial, feed

# Two sequences of different lengths: what each has seen, then what it is given next.
_SEEN, _NEXT = ([11, 23, 5], [17]), ([29, 7], [13])
_KV_STEP = 256  # stock caches grow by this many positions


def probe(network: Network, vocab_size: int) -> Sliced[tuple[Forward, Traits]]:
    single = GeneralForward(network, "single")
    seen, following = ([[token % vocab_size for token in run] for run in runs] for runs in (_SEEN, _NEXT))
    slots = [Slot(single.new_cache()) for _ in seen]
    answers = []
    for slot, first, second in zip(slots, seen, following, strict=True):
        feed(single, [slot], [first], wanted=False)
        yield
        answers.append(feed(single, _copies(single, [slot]), [second]))
        yield
    expected = mx.concatenate(answers)
    if not mx.isfinite(expected).all().item():
        raise EngineError("its logits are not finite numbers, so its weights are damaged")
    if expected.shape[-1] < vocab_size:
        raise EngineError(
            f"it makes {expected.shape[-1]} logits, but config.json gives vocab_size {vocab_size}"
        )

    kinds = {kind(cache) for cache in leaves(slots[0].cache)}
    footprint = Footprint(weights.weight_bytes(network.model), *_cache_costs(slots[0]))
    tolerance = 2e-3 if expected.dtype == mx.float32 else 5e-2
    first_rows = mx.array([0, len(following[0])])
    trial = Trial(seen, following, expected)
    trials = {"ragged": trial, "decode": Trial(seen, [run[:1] for run in following], expected[first_rows])}
    forward, batching = single, "single"
    for name, attempt in trials.items():
        candidate = GeneralForward(network, name)
        if attempt.agrees(candidate, _copies(single, slots), tolerance):
            forward, batching = candidate, name
            break
        yield

    plain = kinds == {"KVCache"}
    if fused := (
        yield from try_fused(network, trial, plain=plain and batching == "ragged" and not forward.windowed)
    ):
        return fused, Traits(Footprint(footprint.weight_bytes, fused.decoder.bytes_per_token), True, "fused")
    return forward, Traits(footprint, plain, batching, network.whole_images)


def _copies(forward: Forward, slots: list[Slot]) -> list[Slot]:
    return [Slot(forward.copy(slot.cache), slot.length) for slot in slots]


def _cache_costs(slot: Slot) -> tuple[int, int]:
    """Bytes per token and per sequence. A sliding window counts as if it never slid."""
    per_token = per_sequence = 0
    for cache in leaves(slot.cache):
        size, keys = sum(array.nbytes for array in state_arrays([cache])), getattr(cache, "keys", None)
        if kind(cache) == "ArraysCache":
            per_sequence += size
        else:
            per_token += size // (
                max(keys.shape[2], 1) if isinstance(keys, mx.array) and keys.ndim == 4 else _KV_STEP
            )
    return per_token, per_sequence
