"""Puts an adapter on a loaded model, and checks that the model's own code will honour it."""

import mlx.core as mx

from ...contracts.backend import Sliced
from ...errors import ConfigError
from ..execution.forward import Forward, GeneralForward
from ..execution.network import Network
from ..execution.trial import Trial, feed
from ..loading.crew import Crew
from ..state.slots import Slot
from .applying import Attached
from .formats import MERGE_IT
from .placing import place
from .reading import Lora

_SEEN, _NEXT = [[1, 2], [3], [4]], [[5], [6], [7]]
_TOLERANCE = 5e-2  # above rounding, and far below what a row with another's adapter shows


def attach(lora: Lora, network: Network, forward: Forward) -> Sliced[Attached]:
    attached, crew = Attached(native=network.native), Crew()
    for placed in place(lora, network.model):
        attached.add(placed)
        yield from crew.pause()
    language = {id(module) for module in network.language_model.modules()}
    attached.unreached = {path for path, site in attached.sites.items() if id(site.module) in language}
    if len(attached.unreached) < len(attached.sites):
        attached.image_key = lora.key
    if isinstance(forward, GeneralForward):
        yield from _check(attached, network, forward)
    return attached


def _check(attached: Attached, network: Network, forward: Forward) -> Sliced[None]:
    """A model may read a module's weights without calling it, or give it rows in an order of its own."""
    single = GeneralForward(network, "single")
    slots, answers = [Slot(single.new_cache(), adapter=each) for each in (attached, None, attached)], []
    for slot, seen, following in zip(slots, _SEEN, _NEXT, strict=True):
        yield
        feed(single, [slot], [seen], wanted=False)
        answers.append(feed(single, [Slot(slot.cache.copy(), adapter=slot.adapter)], [following]))
    if attached.unreached:
        raise ConfigError(f"it changes {min(attached.unreached)}, which the model never calls; {MERGE_IT}")
    if not mx.isfinite(expected := mx.concatenate(answers)).all().item():
        raise ConfigError("with it, the model's logits are not finite numbers")
    if not (yield from Trial(_SEEN, _NEXT, expected).agrees(forward, slots, _TOLERANCE)):
        raise ConfigError(f"the model's code cannot apply it to a part of a batch; {MERGE_IT}")
