"""Drawing the same random numbers in the backward pass, for dropout in the attention or inside a formula."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from posenc._ops.constant import CPU

States = Mapping[torch.device, Tensor]


def current(device: torch.device) -> States:
    states = {CPU: torch.get_rng_state()}
    if device.type not in ("cpu", "meta"):
        states[device] = torch.get_device_module(device).get_rng_state(device)
    return states


def seeded(seed: int, device: torch.device) -> States:
    return {place: torch.Generator(place).manual_seed(seed).get_state() for place in (CPU, device)}


@contextmanager
def drawing_from(states: States, device: torch.device) -> Iterator[None]:
    """Afterwards the generators are as they were. With no states it does nothing."""
    before = current(device) if states else {}
    _set(states)
    try:
        yield
    finally:
        _set(before)


def _set(states: States) -> None:
    for device, state in states.items():
        if device == CPU:
            torch.set_rng_state(state)
        else:
            torch.get_device_module(device).set_rng_state(state, device)
