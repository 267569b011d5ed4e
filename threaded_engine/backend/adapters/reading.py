"""From an adapter's folder or Hub id to its updates. Any thread may do this."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...contracts.backend import Adapter
from ...errors import ConfigError
from ..loading.checkpoints import MlxCheckpoint
from ..loading.download import locate_adapter
from ..loading.folder import FolderState, read_bytes, read_json
from ..loading.sources import read_header
from .formats import Format, Halves, MlxLm, Peft, format_of
from .updates import Update

logger = logging.getLogger("threaded_engine")

_CONFIG = "adapter_config.json"
_WEIGHTS = (Peft.weights_file, MlxLm.weights_file)
_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16}
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,4})(\.\w+)")


@dataclass(frozen=True, eq=False)
class Lora(Adapter):
    updates: Mapping[str, Update]  # by the module's name in the files
    from_mlx: bool  # see Format
    folder: Path
    state: FolderState

    def changed(self) -> bool:
        """Like a model, one whose folder has been removed goes on serving from memory."""
        return self.state.changed() and self.folder.exists()


def read_adapter(source: str, checkpoint: MlxCheckpoint) -> Lora:
    folder = locate_adapter(source, _CONFIG, _WEIGHTS)
    state = FolderState(folder, lambda place: [place / name for name in (_CONFIG, *_WEIGHTS)])
    if not (folder / _CONFIG).exists():
        raise ConfigError(f"it has no {_CONFIG}")
    format = format_of(read_json(folder / _CONFIG), checkpoint.config["model_type"])
    if not (folder / format.weights_file).exists():
        raise ConfigError(f"it has no {format.weights_file} (a pickled .bin file is never read)")
    updates = dict(_updates(folder / format.weights_file, format))
    if state.changed():
        raise ConfigError("its files changed while they were read; reload to take them")
    _warn_of_another_base(source, format.base, checkpoint.name)
    nbytes = 2 * sum(update.nbytes for update in updates.values())
    return Lora(source, _digest(updates, format), nbytes, updates, format.from_mlx, folder, state)


def _updates(path: Path, format: Format) -> Iterator[tuple[str, Update]]:
    pairs: dict[str, dict[str, Any]] = defaultdict(dict)
    for weight, entry in sorted(read_header(path).items()):
        if found := format.half(weight):
            pairs[found[0]][found[1]] = entry
    if not pairs:
        raise ConfigError(f"its {path.name} has no low-rank weights")
    stacks: dict[str, dict[int, Halves]] = defaultdict(dict)
    for module, halves in pairs.items():
        if len(halves) < 2:
            raise ConfigError(f"it has only one of the two halves for {module}")
        down, up = format.arrange(module, *(_read(path, module, halves[half]) for half in "ab"))
        if not (update := Update.of(module, down, up, 1)):
            continue
        scale = format.scale(module, down.shape[-2])
        if expert := _ONE_EXPERT.fullmatch(module):
            stacks[expert[1] + expert[3]][int(expert[2])] = down * scale, up
        elif scale:
            yield module, update._replace(gain=update.gain * scale)
    for module, experts in stacks.items():
        downs, ups = (_stack({e: pair[half] for e, pair in experts.items()}) for half in (0, 1))
        if update := Update.of(module, downs, ups, 1):
            yield module, update


def _read(path: Path, module: str, entry: Mapping[str, Any]) -> NDArray[np.float32]:
    data = read_bytes(path, entry["offset"], entry["size"])
    if entry["dtype"] == "BF16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
    if entry["dtype"] not in _FLOATS:
        raise ConfigError(
            f"its weights for {module} are {entry['dtype']}, and must be floats of 16 bits or more"
        )
    return data.view(_FLOATS[entry["dtype"]]).astype(np.float32, copy=False).reshape(entry["shape"])


def _stack(matrices: Mapping[int, NDArray[Any]]) -> NDArray[np.float32]:
    """Zeros make up for experts that are missing, and for smaller ranks."""
    shape = np.max([matrix.shape[-2:] for matrix in matrices.values()], axis=0)
    stack = np.zeros((max(matrices) + 1, *shape), np.float32)
    for expert, matrix in matrices.items():
        stack[expert, : matrix.shape[-2], : matrix.shape[-1]] = matrix
    return stack


def _digest(updates: Mapping[str, Update], format: Format) -> str:
    digest = xxhash.xxh3_128(format.weights_file.encode())
    for module, (down, up, gain) in updates.items():
        for part in (repr((module, down.shape, up.shape, gain)).encode(), down.data, up.data):
            digest.update(part)
    return digest.hexdigest()


def _warn_of_another_base(source: str, base: object, model: str) -> None:
    """Only a warning: copies and conversions of a model go by many names."""
    if isinstance(base, str) and Path(base).name.lower() not in model.lower():
        logger.warning("the adapter %s was trained on %r, and is applied to %s", source, base, model)
