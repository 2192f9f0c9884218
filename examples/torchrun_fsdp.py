"""Train with FSDP2 from a meta-device build: torchrun --nproc-per-node 2 examples/torchrun_fsdp.py [scheme]"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from posenc.lab import Transformer

device = "cuda" if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]) else "cpu"
if device == "cuda":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if device == "cuda" else "gloo")
mesh = init_device_mesh(device, (dist.get_world_size(),))
torch.manual_seed(dist.get_rank())

with torch.device("meta"):
    model = Transformer(32, dim=32, num_heads=4, num_layers=2, encoding=[*sys.argv, "rotary"][1], causal=True)
fully_shard(model, mesh=mesh).to_empty(device=device)
for module in model.modules():  # only weights need this: a formula has nothing to initialise
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()

optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-2), []
for _ in range(20):
    tokens = ((torch.randint(32, (8, 1)) + torch.arange(17)) % 32).to(device)  # learn to count
    loss = torch.nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

if dist.get_rank() == 0:
    print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f} on {dist.get_world_size()} ranks")
assert losses[-1] < losses[0] / 2
dist.barrier()
dist.destroy_process_group()
