"""A tensor that belongs to a formula, not to a model's state."""

import pickle
from typing import Any

import torch
from torch import Tensor

from posenc._ops.torch_compat import tracing, unobserved

CPU = torch.device("cpu")


class Constant:
    """A CPU tensor, and a copy on each device where it has been wanted.

    It is no buffer, so casting, meta initialisation, checkpoint loading and DDP's broadcasts all leave it alone.
    """

    def __init__(self, values: Any, dtype: torch.dtype) -> None:
        with torch.inference_mode(False):
            self.master = torch.tensor(values, dtype=dtype, device=CPU)
        self.key = pickle.dumps(values)  # the same for equal constants
        self._copies: dict[torch.device, Tensor] = {}

    def on(self, device: torch.device) -> Tensor:
        """The values on a device. They must not be written to."""
        if device == CPU:
            return self.master
        if device in self._copies:
            return self._copies[device]
        if tracing():
            return self.master.to(device)
        with unobserved(), torch.inference_mode(False):
            return self._copies.setdefault(device, self.master.to(device))

    def __deepcopy__(self, memo: Any) -> "Constant":
        return self  # it never changes, and its copies on devices stay ready

    def __reduce__(self) -> tuple[Any, ...]:
        # As numbers, so that torch.load's map_location cannot take the master off the CPU.
        return Constant, (self.master.tolist(), self.master.dtype)
