"""Trains through the native library alone, without importing the lazyshard package.

torchrun --nproc-per-node 2 examples/native_ops.py path/to/liblazyshard.so
"""

import sys

import torch
import torch.distributed as dist
from torch import nn

torch.ops.load_library(sys.argv[1])
ops = torch.ops.lazyshard

dist.init_process_group("gloo")
rank, group = dist.get_rank(), dist.group.WORLD
assert group is not None

table = ops.shard(torch.arange(10.0), group.group_name)
mine, total = ops.local_shard(table).tolist(), table.sum().item()
print(f"rank {rank} stores {mine} and reads the sum {total}\n", end="")

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
parameters = dict(model.named_parameters())
ops.shard_parameters(list(parameters.values()), list(parameters), group.group_name)
optimizer = torch.optim.Adam(model.parameters(), lr=0.03)

torch.manual_seed(1 + rank)
for step in range(101):
    x = torch.randn(32, 4)
    loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    ops.backward(loss)
    ops.enter_collective()
    optimizer.step()
    ops.leave_collective()
    if rank == 0 and step % 100 == 0:
        print(f"step {step}: loss {loss.item():.4f}\n", end="")

dist.destroy_process_group()
