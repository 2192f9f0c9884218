"""The processes that share a comparison: one, or those that torchrun started."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from posenc import checks

Result = TypeVar("Result")


@dataclass(frozen=True)
class ProcessGroup:
    device: torch.device
    rank: int = 0
    size: int = 1

    def on_rank_zero(self, action: Callable[[], Result]) -> Result:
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
            value = value.clone()
            dist.all_reduce(value)
        return value.item() / self.size


def own_rank() -> int:
    """This process's number under torchrun, and otherwise 0."""
    return int(os.environ["RANK"]) if _launched() else 0


def join_processes(device_name: str) -> ProcessGroup:
    """Choose this process's device, and use the process group that exists or that torchrun has prepared."""
    device = _device(device_name)
    if device.type == "cuda" and _launched():
        torch.cuda.set_device(device)
    if _launched() and not dist.is_initialized():
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)  # not sooner, since a script may compare again
    if dist.is_available() and dist.is_initialized():
        return ProcessGroup(device, dist.get_rank(), dist.get_world_size())
    return ProcessGroup(device)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _launched() -> bool:
    return {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys() and int(os.environ["WORLD_SIZE"]) > 1


def _device(name: str) -> torch.device:
    if name == "auto":
        name = (
            "cuda"
            if torch.cuda.is_available()
            else "mps"
            if torch.backends.mps.is_available() and not _launched()
            else "cpu"
        )
    if name.startswith("cuda") and _launched():
        if name != "cuda":
            raise ValueError(f"under torchrun each process takes its own GPU; pass device='cuda', not {name}")
        name = f"cuda:{os.environ.get('LOCAL_RANK', '0')}"
    return checks.device(name)
