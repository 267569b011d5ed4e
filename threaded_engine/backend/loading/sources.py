"""Where a model's weights come from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol, cast

import mlx.core as mx

from ...errors import ConfigError
from .folder import INDEX, read_index, weight_files


class WeightSource(Protocol):
    """Weights under the names that their publisher or MLX's converter gives them."""

    @property
    def shapes(self) -> Mapping[str, Sequence[int]]: ...

    @property
    def nbytes(self) -> int: ...

    def arrays(self) -> dict[str, mx.array]:
        """Lazy: nothing is read until it is evaluated. Only the owner thread may call this."""


class Safetensors:
    """The safetensors files of a folder. Making it reads their headers."""

    def __init__(self, model: str, folder: Path) -> None:
        paths, index = weight_files(folder), read_index(folder)
        if not paths:
            raise ConfigError(f"{model} has no .safetensors weights; convert it with mlx_lm.convert")
        if missing := [path for path in paths if not path.exists()]:
            raise ConfigError(f"{model} lacks the weights file {missing[0].name}")
        self.nbytes = sum(path.stat().st_size for path in paths)
        self.shapes: dict[str, list[int]] = {}
        self._homes: dict[str, Path] = {}
        for path in paths:
            for name, shape in _read_header(path).items():
                listed_in = folder / index.get(name, "")
                if name in self._homes and listed_in not in paths:
                    raise ConfigError(
                        f"{model} has {name} in both {self._homes[name].name} and {path.name}, and no "
                        f"{INDEX} that chooses; remove the files that are left over"
                    )
                if name not in self._homes or listed_in == path:
                    self.shapes[name], self._homes[name] = shape, path

    def arrays(self) -> dict[str, mx.array]:
        files = {path: cast(dict[str, mx.array], mx.load(str(path))) for path in set(self._homes.values())}
        return {name: files[path][name] for name, path in self._homes.items()}


def _read_header(path: Path) -> dict[str, list[int]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise ConfigError(
            f"the weights file {path} is truncated or corrupt ({error}); fetch it again"
        ) from None
