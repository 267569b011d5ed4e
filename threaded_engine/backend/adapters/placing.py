"""Finds the modules that an adapter's names mean. MLX's classes name them a little differently from
transformers', and mlx-vlm's from mlx-lm's."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import mlx.nn as nn
import numpy as np
from numpy.typing import NDArray

from ...errors import ConfigError
from ...kernels.fusion import family
from ...kernels.layers import PackedExperts, PackedLinear
from .formats import MERGE_IT
from .reading import Lora
from .updates import Update

_WRAPPERS = {"model", "language_model", "text_model", "transformer", "backbone", "gpt_neox", "thinker"}
_SYNONYMS = {
    "vision_tower": "vision",
    "vision_model": "vision",
    "visual": "vision",
    "h": "layers",
    "block_sparse_moe": "mlp",
    "switch_mlp": "experts",
    "switch_glu": "experts",
}
# If the model has no module that ends in the first: the ones among which its outputs are divided.
_RENAMED = {
    "shared_mlp.input_linear": ("mlp.gate_proj", "mlp.up_proj"),
    "shared_mlp.output_linear": ("mlp.down_proj",),
    "experts.gate_up_proj": ("experts.gate_proj", "experts.up_proj"),
    "experts.w1": ("experts.gate_proj",),
    "experts.w2": ("experts.down_proj",),
    "experts.w3": ("experts.up_proj",),
}
# Where a model is loaded without one of these, as from a GGUF file, no request can reach it.
_ENCODERS = {"vision", "multi_modal_projector", "embed_vision", "audio_tower", "embed_audio"}
_HEAD, _TABLES = "lm_head", ("embed_tokens", "wte", "embeddings")
# The modules whose weights these families rescale as they load, which transformers' updates would miss.
_RESCALED = {"falcon_h1": "", "baichuan_m1": _HEAD, "bailing_moe": _HEAD, "bailing_moe_linear": _HEAD}
_KINDS = {"Linear": "linear", "Embedding": "embedding", "SwitchLinear": "experts", "Experts": "experts"}


class Site(NamedTuple):
    """Where a model holds a module."""

    path: str
    container: Any
    key: str | int
    module: Any
    parent: "Site | None"

    @property
    def kind(self) -> str | None:
        """By name, since a subclass may compute something else."""
        return _KINDS.get(type(self.module).__name__.removeprefix("Quantized").removeprefix("Packed"))

    @property
    def shape(self) -> tuple[int, ...]:
        module = self.module
        if isinstance(module, PackedLinear):
            return module.matrix.outputs, module.matrix.inputs
        if isinstance(module, PackedExperts):
            return module.num_experts, module.output_dims, module.input_dims
        *outer, words = module.weight.shape
        return *outer, (words * 32 // module.bits if "scales" in module else words)


class Placed(NamedTuple):
    site: Site
    update: Update  # shaped like the module's weights
    lookup: bool  # it changes the rows that an embedding gives, and no product


def place(lora: Lora, model: nn.Module) -> Iterator[Placed]:
    """Raises ConfigError if the adapter does not fit the model."""
    sites: dict[str, list[Site]] = defaultdict(list)
    for site in _sites(model, "", None):
        if "weight" in site.module or site.kind:
            sites[_plain(site.path)].append(site)
    rescaled, taken = None if lora.from_mlx else _RESCALED.get(family(model)), set()
    absent = _ENCODERS - {name.partition(".")[0] for name in sites}
    reachable = {
        name: each for name, each in lora.updates.items() if _plain(name).partition(".")[0] not in absent
    }
    for name, update in (reachable or lora.updates).items():
        if rescaled is not None and name.endswith(rescaled):
            raise ConfigError(f"it changes {name}, which {family(model)} models rescale; {MERGE_IT}")
        targets = _targets(name, sites)
        for site, up in zip(targets, _divide(update.up, len(targets), family(model)), strict=True):
            for placed in _uses(name, site, update._replace(up=up), lora.from_mlx):
                if (site.path, placed.lookup) in taken:
                    raise ConfigError(f"it changes {site.path} twice, once as {name}")
                taken.add((site.path, placed.lookup))
                yield placed._replace(update=_fit(name, site, placed.update))


def _divide(up: NDArray[np.float16], count: int, model_type: str) -> list[NDArray[np.float16]]:
    interleaved = model_type == "gpt_oss"
    parts = [up[..., i::count, :] for i in range(count)] if interleaved else np.array_split(up, count, -2)
    return [np.ascontiguousarray(part) for part in parts]


def _sites(container: Any, path: str, parent: Site | None) -> Iterator[Site]:
    for key, value in container.items() if isinstance(container, dict) else enumerate(container):
        here = f"{path}.{key}".lstrip(".")
        if isinstance(value, nn.Module):
            yield (site := Site(here, container, key, value, parent))
            yield from _sites(value, here, site)
        elif isinstance(value, dict | list):
            yield from _sites(value, here, parent)


def _plain(path: str) -> str:
    """The same for all spellings of a module."""
    words = [_SYNONYMS.get(word, word) for word in path.split(".") if word not in _WRAPPERS]
    return ".".join(words).replace("vision.vision.", "vision.").replace("experts.experts.", "experts.")


def _targets(name: str, sites: dict[str, list[Site]]) -> list[Site]:
    plain = _plain(name)
    spellings = [[plain]]
    spellings += [
        [plain.removesuffix(old) + part for part in new]
        for old, new in _RENAMED.items()
        if plain.endswith(old)
    ]
    if plain == _HEAD:  # a tied head is the embedding, read the other way
        spellings += [[table] for table in _TABLES]
    for parts in spellings:
        if all(len(sites.get(part, ())) == 1 for part in parts):
            return [sites[part][0] for part in parts]
    raise ConfigError(
        f"it changes {name}, which the model does not have. If it was not trained on another base, {MERGE_IT}"
    )


def _uses(name: str, site: Site, update: Update, ties: bool) -> list[Placed]:
    if site.kind is None:
        raise ConfigError(f"it changes {name}, a {type(site.module).__name__}: not supported; {MERGE_IT}")
    if site.kind != "embedding" or _plain(name) == _HEAD:
        return [Placed(site, update, False)]
    update = update.transposed()
    return [Placed(site, update, lookup) for lookup in ((True, False) if ties else (True,))]


def _fit(name: str, site: Site, update: Update) -> Update:
    if site.kind == "experts" and update.down.ndim == 3 and (missing := site.shape[0] - len(update.up)) > 0:
        zeros = ((0, missing), (0, 0), (0, 0))
        update = update._replace(down=np.pad(update.down, zeros), up=np.pad(update.up, zeros))
    if update.shape != site.shape:
        raise ConfigError(
            f"it takes {name} to have the shape {update.shape}, but the model's has {site.shape}; was it "
            "trained on another base?"
        )
    return update
