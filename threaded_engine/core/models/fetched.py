"""A config with all that could be fetched and checked off the owner thread."""

from collections.abc import Mapping
from dataclasses import dataclass

from ...config.engine import EngineConfig, Entry
from ...config.settings import Footprint
from ...contracts.backend import Checkpoint
from ...text.frontend import Frontend


@dataclass(frozen=True)
class FetchedModel:
    config: EngineConfig  # of an engine with this model alone
    frontend: Frontend
    draft: Checkpoint | None
    estimate: Footprint  # of the model and its draft

    @property
    def checkpoint(self) -> Checkpoint:
        return self.frontend.checkpoint

    @property
    def may_sleep(self) -> bool:
        return bool(self.config.lazy_load or self.config.idle_unload_seconds)

    def has_weights_of(self, other: "FetchedModel") -> bool:
        return self.checkpoint is other.checkpoint and self.config.quantization == other.config.quantization


@dataclass(frozen=True)
class FetchedConfig:
    config: EngineConfig  # as it was given
    models: Mapping[Entry, FetchedModel]
