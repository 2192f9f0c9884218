"""Single tensors from a safetensors file on the hub. It may take gigabytes, and safetensors opens only local files."""

import json
import math
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

_FLOATS = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32, "F64": torch.float64}
_MAX_HEADER = 10**8  # bytes, as in safetensors itself


class RemoteWeights:
    """The file that `read(start, count)` gives the bytes of, and that errors call `label`."""

    def __init__(self, read: Callable[[int, int], bytearray], label: str) -> None:
        self._read, self._label = read, label
        size, header = int.from_bytes(read(0, 8), "little"), None
        if 0 < size <= _MAX_HEADER:
            with suppress(ValueError, RecursionError):
                header = json.loads(read(8, size))
        if not isinstance(header, dict):
            raise self._damaged("in its header")
        self._header, self._data_start = header, 8 + size
        self.names: list[str] = [name for name in header if name != "__metadata__"]

    def tensor(self, name: str) -> Tensor:
        match self._header.get(name):
            case {"dtype": str(kind), "shape": list(shape), "data_offsets": [int(first), int(end)]} if first < end:
                if kind not in _FLOATS:
                    raise TypeError(f"{name} in {self._label} holds {kind}, but a position table must hold floats")
                data = self._read(self._data_start + first, end - first)
                if data and len(data) == math.prod(shape) * _FLOATS[kind].itemsize:
                    return torch.frombuffer(data, dtype=_FLOATS[kind]).view(shape)
        raise self._damaged(f"at {name}")

    def _damaged(self, where: str) -> ValueError:
        return ValueError(f"{self._label} is truncated or damaged {where}; try another revision=")
