"""What a GGUF file says before its weights: its settings, and where each tensor lies."""

import struct
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ....errors import ConfigError, describe
from ..folder import read_bytes


def read_header(path: Path) -> tuple[dict[str, Any], dict[str, tuple[str, list[int], int, int]]]:
    """Each tensor has its type, shape, offset and size."""
    try:
        if (magic := bytes(read_bytes(path, 0, 4))) != b"GGUF":
            raise ConfigError(f"{path} is not a GGUF file: it begins with {magic!r}")
        reader = _Reader(path)
        settings = {
            name: reader.lists[name] if name in reader.lists else field.contents()
            for name, field in reader.fields.items()
        }
    except ConfigError:
        raise
    except (EOFError, struct.error):
        raise ConfigError(f"the GGUF file {path} is truncated; fetch it again") from None
    except (OSError, ValueError, LookupError, OverflowError, RecursionError) as error:
        raise ConfigError(
            f"the GGUF file {path} is corrupt, or of a kind that is not supported ({describe(error)})"
        ) from None
    if reader.byte_order != "I":
        raise ConfigError(f"the GGUF file {path} is big-endian, which is not supported")
    tensors = {
        t.name: (t.tensor_type.name, t.shape.tolist()[::-1], t.data_offset, t.n_bytes) for t in reader.tensors
    }
    return settings, tensors


class _Reader(gguf.GGUFReader):
    """The library makes arrays for each item of a list, which takes ten seconds for a vocabulary."""

    def __init__(self, path: Path) -> None:
        self.lists: dict[str, list[Any]] = {}
        self._list: list[Any] | None = None
        super().__init__(path)

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != gguf.GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind, count = struct.unpack_from("<IQ", self.data.data, orig_offs)
        if kind == gguf.GGUFValueType.STRING:
            self._list, end = self._strings(orig_offs + 12, count)
        else:
            numbers = self._get(orig_offs + 12, self.gguf_scalar_to_np[kind], count)
            self._list, end = numbers.tolist(), orig_offs + 12 + numbers.nbytes
        return end - orig_offs, [], [], []

    def _push_field(self, field: gguf.ReaderField, skip_sum: bool = False) -> int:
        if self._list is not None:
            self.lists[field.name], self._list = self._list, None
        return super()._push_field(field, skip_sum)

    def _strings(self, offset: int, count: int) -> tuple[list[str], int]:
        data, length, strings = self.data.data, struct.Struct("<Q").unpack_from, []
        if 8 * count > len(data):
            raise EOFError
        for _ in range(count):
            start = offset + 8
            offset = start + length(data, offset)[0]
            strings.append(str(data[start:offset], "utf-8", "replace"))
        return strings, offset
