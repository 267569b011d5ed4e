"""Finds at load the fastest way to run a model that gives the model's own logits.

fused    one native operation for the whole step
ragged   any mix of prompt chunks, drafts and decodes in one pass
decode   single tokens share a pass; longer runs take one each (recurrent layers)
single   one sequence per pass

Apart from that, it finds whether decoding sequences can be stacked: see state/stacks.py. A model that
can only do that, a stack to a pass, counts as `decode`.
"""

import mlx.core as mx

from ...config.settings import Footprint
from ...contracts.backend import Sliced, Traits
from ...errors import EngineError
from ..state.layers import Windowed, kind_of
from ..state.slots import Slot
from .forward import Forward, GeneralForward
from .fused import fuse_unchecked, try_fused
from .horizon import find_horizon
from .network import Network
from .trial import Trial, feed_in_slices
from .verdicts import fused_verdict

# Two sequences of different lengths: what each has seen, then what it is given next.
_SEEN, _NEXT = ([11, 23, 5], [17]), ([29, 7], [13])
_SLICE_BYTES = 128 << 20  # of weights. Not a time, so that every rank cuts the same slices.


def probe(network: Network, vocab_size: int, context: int) -> Sliced[tuple[Forward, Traits]]:
    verdict = fused_verdict(network)
    if verdict and verdict.load():
        yield
        fused = fuse_unchecked(network)
        yield
        return fused, fused.traits(network.weight_bytes)
    forward, traits = yield from _try_each_way(network, vocab_size, context)
    if verdict and traits.batching == "fused":
        verdict.store(True)
    return forward, traits


def _try_each_way(network: Network, vocab_size: int, context: int) -> Sliced[tuple[Forward, Traits]]:
    single, slices = GeneralForward(network, "single"), 1 + network.checkpoint.weights.nbytes // _SLICE_BYTES
    seen, following = ([[token % vocab_size for token in run] for run in runs] for runs in (_SEEN, _NEXT))
    slots = [Slot(single.new_cache()) for _ in seen]
    answers = []
    for slot, first, second in zip(slots, seen, following, strict=True):
        yield from feed_in_slices(single, [slot], [first], slices, wanted=False)
        answers.append((yield from feed_in_slices(single, _copies([slot]), [second], slices)))
    expected = mx.concatenate(answers)
    if not mx.isfinite(expected).all().item():
        raise EngineError("its logits are not finite numbers, so its weights are damaged")
    if expected.shape[-1] < vocab_size:
        raise EngineError(
            f"it makes {expected.shape[-1]} logits, but config.json gives vocab_size {vocab_size}"
        )

    footprint = Footprint(network.weight_bytes, 0) + slots[0].cache.footprint()
    tolerance = 2e-3 if expected.dtype == mx.float32 else 5e-2
    first_rows = mx.array([0, len(following[0])])
    trial = Trial(seen, following, expected, slices)
    decodes = trial._replace(following=[run[:1] for run in following], expected=expected[first_rows])
    trials = {"ragged": trial, "decode": decodes}
    forward, batching = single, "single"
    for name, attempt in trials.items():
        candidate = GeneralForward(network, name)
        if (yield from attempt.agrees(candidate, _copies(slots), tolerance)):
            forward, batching = candidate, name
            break

    if fused := (yield from try_fused(network, trial, masks_window=forward.windowed)):
        return fused, fused.traits(footprint.weight_bytes)
    # Padding changes the order of a sum, and the native kernels promise a ragged model the same bits.
    stacks = not (network.native and batching == "ragged") and (
        yield from _can_stack(network, slots, decodes, tolerance)
    )
    if stacks or batching != "single":
        forward = GeneralForward(network, batching, stacks=stacks)
        horizon = yield from find_horizon(forward, single, slots[0], context, tolerance)
        forward = GeneralForward(network, batching, horizon, stacks=stacks)
        batching = "single" if not horizon else "decode" if batching == "single" else batching
    reach = slots[0].cache.reach
    return forward, Traits(footprint, batching, reach, whole_images=network.whole_images, looks_ahead=stacks)


def _can_stack(network: Network, slots: list[Slot], trial: Trial, tolerance: float) -> Sliced[bool]:
    """Tries a stack of one, and one with padding. Windows are narrowed, so that a few tokens pass them."""
    stacking, single = GeneralForward(network, "single", stacks=True), GeneralForward(network, "single")
    slots = _copies(slots)
    windows = [leaf for slot in slots for leaf in slot.cache.leaves if isinstance(kind_of(leaf), Windowed)]
    for leaf in windows:
        kind_of(leaf).drop(leaf, 0)  # its spare room
        leaf.max_size = len(_SEEN[0])
    if windows:
        expected = yield from feed_in_slices(single, _copies(slots), trial.following, trial.slices)
        trial = trial._replace(expected=expected)
    for count in (1, len(slots)):
        first = Trial(trial.seen[:count], trial.following[:count], trial.expected[:count], trial.slices)
        if not (yield from first.agrees(stacking, _copies(slots[:count]), tolerance)):
            return False
    return True


def _copies(slots: list[Slot]) -> list[Slot]:
    return [Slot(slot.cache.copy()) for slot in slots]
