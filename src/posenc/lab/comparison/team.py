"""The processes that share a comparison: one, or those that torchrun started."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

Result = TypeVar("Result")


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    def lead(self, action: Callable[[], Result]) -> Result:
        """Act on rank 0 alone, and give every rank the result or the error. Only rank 0 needs to see the folder."""
        if self.size == 1:
            return action()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = action()
            except (ValueError, OSError) as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, src=0)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]  # type: ignore[no-any-return]

    def wrap(self, model: nn.Module) -> nn.Module:
        return model if self.size == 1 else nn.parallel.DistributedDataParallel(model)

    def mean(self, value: Tensor) -> float:
        if self.size > 1:
            dist.all_reduce(value := value.clone())
        return value.item() / self.size


def own_rank() -> int:
    """This process's number under torchrun, and otherwise 0."""
    return int(os.environ["RANK"]) if _launched() else 0


def join(device_name: str) -> Team:
    """Choose this process's device, and use the process group that exists or that torchrun has prepared."""
    device = _device(device_name)
    if device.type == "cuda" and _launched():
        torch.cuda.set_device(device)
    if _launched() and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)  # not sooner, since a script may compare again
    if dist.is_available() and dist.is_initialized():
        return Team(device, dist.get_rank(), dist.get_world_size())
    return Team(device)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _launched() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() and int(os.environ["WORLD_SIZE"]) > 1


def _device(name: str) -> torch.device:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available() and not _launched())}
    counts["cpu"] = 1
    present = [kind for kind, count in counts.items() if count]
    kind, _, number = (present[0] if name == "auto" else name).partition(":")
    if kind == "cuda" and _launched():
        if number:
            raise ValueError(f"under torchrun each process takes its own GPU; pass --device cuda, not {name}")
        name = f"cuda:{(number := os.environ.get('LOCAL_RANK', '0'))}"
    if kind not in counts or (number and not number.isdecimal()) or int(number or 0) >= counts[kind]:
        usable = ", ".join(f"cuda:0 to cuda:{counts[k] - 1}" if counts[k] > 1 else k for k in present)
        raise ValueError(f"there is no device {name!r} here; choose from auto, {usable}")
    return torch.device(kind, int(number)) if number else torch.device(kind)
