"""A tensor that belongs to a formula, not to a model's state."""

from typing import Any

import torch
from torch import Tensor

from posenc._ops.tracing import tracer


class Constant:
    """A CPU tensor, and a copy on each device where it has been wanted.

    It is no buffer, so casting, meta initialisation, checkpoint loading and DDP's broadcasts all leave it alone.
    """

    def __init__(self, values: Any, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            self.master = torch.tensor(values, dtype=dtype, device="cpu")
        self._copies: dict[torch.device, Tensor] = {}

    def beside(self, x: Tensor) -> Tensor:
        """The values on the device of `x`. They must not be written to."""
        if x.is_cpu:
            return self.master
        if x.device in self._copies:
            return self._copies[x.device]
        if x.is_meta or tracer(x):
            return self.master.to(x.device)
        with torch.inference_mode(False):
            return self._copies.setdefault(x.device, self.master.to(x.device))

    def __reduce__(self) -> tuple[Any, ...]:
        # As numbers, so that torch.load's map_location cannot take the master off the CPU.
        return Constant, (self.master.tolist(), self.master.dtype)
