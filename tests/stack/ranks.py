"""Run by test_distributed.py under torchrun: two gloo ranks must match one process, for every scheme."""

import copy
import faulthandler
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel

import posenc
from tests.processes import FSDP_RUNS_ON_CPU
from tests.schemes import CALLABLE, DIM, HEAD_DIM, HEADS, SCHEMES, Block, place, trainable


class Model(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.inlet, self.block = torch.nn.Linear(DIM, DIM), Block(name)

    def forward(self, x):
        return self.block(self.inlet(x)).float().sin().mean()


def setting(name):
    """The same on both ranks: a model, and each rank's batch, of lengths 8 and 12."""
    torch.manual_seed(0)
    return Model(name), [torch.randn(2, length, DIM) for length in (8, 12)]


def same(ours, expected, **tolerance):
    torch.testing.assert_close(ours, expected, **tolerance or {"rtol": 1e-5, "atol": 1e-6})


def gradients(model):
    return [p.grad.full_tensor() if hasattr(p.grad, "full_tensor") else p.grad for p in trainable(model)]


def ddp(name):
    model, batches = setting(name)
    shared = DistributedDataParallel(copy.deepcopy(model))
    for _ in range(2):  # DDP rewrites buffers from the second step on
        model.zero_grad(), shared.zero_grad()
        losses = [model(x) for x in batches]
        (sum(losses) / 2).backward()
        (loss := shared(batches[rank])).backward()
        same([loss, *gradients(shared)], [losses[rank], *gradients(model)])


def sharded_from_meta(make):
    with torch.device("meta"):
        model = make()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    fully_shard(model, mesh=mesh, mp_policy=policy).to_empty(device="cpu")
    for module in model.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()
    return model


def fsdp(name):
    (model, batches), saved, loaded = setting(name), *(sharded_from_meta(lambda: Model(name)) for _ in range(2))
    dcp.save(saved.state_dict(), checkpoint_id=folder / name)
    dcp.load(state := loaded.state_dict(), checkpoint_id=folder / name)
    loaded.load_state_dict(state)
    model.load_state_dict({key: value.full_tensor() for key, value in saved.state_dict().items()})
    # One process rounds each batch's gradient to bfloat16 and averages in float32, as the ranks do.
    alone = [copy.deepcopy(model).bfloat16() for _ in batches]
    losses = [twin(x.bfloat16()) for twin, x in zip(alone, batches, strict=True)]
    sum(losses).backward()
    (loss := loaded(batches[rank])).backward()
    mean = [(a.float() + b.float()) / 2 for a, b in zip(*map(gradients, alone), strict=True)]
    same([loss, *gradients(loaded)], [losses[rank], *mean])


def sinusoidal_start_under_fsdp():
    learned = sharded_from_meta(lambda: posenc.Learned(9, DIM, init="sinusoidal"))
    same(learned.weight.full_tensor(), posenc.Sinusoidal(DIM).table(9))


def split_sequence(name, owned):
    """Each rank encodes its own tokens, gathers the keys, and attends for its own queries."""
    model, (_, x) = setting(name)
    expected = model(x)
    wanted = torch.autograd.grad(expected, trainable(model))
    pe, mine, everyone = model.block.pe, owned[rank], owned.flatten()
    at = place(pe, len(mine), mine)
    v = pe.embed(model.inlet(x[:, mine]), at)[..., -DIM:].unflatten(-1, (HEADS, HEAD_DIM)).transpose(1, 2)
    q, k = pe.rotate(v, v[:, :1], at, length=x.shape[1])
    k, v = (torch.cat(all_gather(part.contiguous()), 2) for part in (k, v[:, 1:]))
    loss = pe.attend(q, k, v, mask=(mine[:, None] >= everyone)[None, None]).sin().mean() / 2
    found = [loss.detach().clone(), *torch.autograd.grad(loss, trainable(model))]
    found = [tensor.contiguous() for tensor in found]
    for tensor in found:
        dist.all_reduce(tensor)
    same(found, [expected, *wanted])


def split_heads(name):
    torch.manual_seed(0)
    pe, qkv = posenc.build(name, dim=6, num_heads=6, causal=True), torch.randn(3, 2, 6, 12, 4)
    mine, heads = pe.shard(rank, 2), slice(3 * rank, 3 * rank + 3)
    whole, part = pe.attend(*qkv, causal=True), mine.attend(*qkv[:, :, heads], causal=True)
    same(torch.cat(all_gather(part.detach().contiguous()), 1), whole)
    if name == "t5":
        (whole.sin().sum() + part.sin().sum()).backward()
        same(mine.weight.grad, pe.weight.grad[:, heads])


if __name__ == "__main__":
    faulthandler.dump_traceback_later(240, exit=True)  # a rank that hangs ends itself
    dist.init_process_group("gloo", timeout=timedelta(seconds=120))
    rank, folder, mesh = dist.get_rank(), Path(sys.argv[1]), init_device_mesh("cpu", (2,))
    chunks = torch.arange(12).view(4, 3)
    for name in SCHEMES:
        ddp(name)
        if FSDP_RUNS_ON_CPU:
            fsdp(name)
        if name in CALLABLE:
            split_sequence(name, chunks.view(2, 6))
            split_sequence(name, chunks[[0, 3, 1, 2]].view(2, 6))
        elif name in ("alibi", "t5"):
            split_heads(name)
        (folder / f"{name}.{rank}.passed").touch()
    if FSDP_RUNS_ON_CPU:
        sinusoidal_start_under_fsdp()
    dist.barrier()  # without it, torch 2.6 can hang on the way out
    dist.destroy_process_group()
