"""Each system's standard recipe, as a training step."""

import importlib
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.workloads import Workload

# `local` is one rank's compute with no communication. `zero3` needs DeepSpeed installed.
SYSTEMS = ["local", "ddp", "fsdp1", "fsdp2", "zero3", "lazyshard", "lazyshard-c10d"]
LEARNING_RATE = 1e-4


def import_system(system: str) -> Any:
    package = {"fsdp": "torch.distributed.fsdp", "zero": "deepspeed", "lazy": "lazyshard"}
    return importlib.import_module(package.get(system[:4], "torch"))


def _wrap(system: str, model: nn.Module, block: str) -> nn.Module:
    package = import_system(system)
    blocks = [module for module in model.modules() if type(module).__name__ == block]
    wrapped: nn.Module = model
    if system == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, find_unused_parameters=block == "Experts"
        )
    elif system == "fsdp1":
        policy = package.wrap.ModuleWrapPolicy({type(blocks[0])})
        wrapped = package.FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_id=torch.device("cpu")
        )
    elif system == "fsdp2":
        mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*blocks, model):
            package.fully_shard(module, mesh=mesh)
    elif system.startswith("lazyshard"):
        package.shard(model, transport="c10d" if system.endswith("c10d") else "auto")
    return wrapped


def _zero3_step(
    model: nn.Module, loss_of: Callable[[nn.Module], torch.Tensor], train: bool
) -> Callable[[], float]:
    os.environ.update(
        RANK=str(dist.get_rank()),
        LOCAL_RANK=str(dist.get_rank()),
        WORLD_SIZE=str(dist.get_world_size()),
    )
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3},
        "gradient_clipping": 0.0,
    }
    optimizer = (
        torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True) if train else None
    )
    engine = import_system("zero3").initialize(model=model, optimizer=optimizer, config=config)[0]

    def step() -> float:
        with torch.set_grad_enabled(train):
            loss = loss_of(engine)
        if train:
            engine.backward(loss)
            engine.step()
        return loss.item()

    return step


def make_step(system: str, workload: Workload) -> Callable[[], float]:
    """Every system uses fused AdamW, the fastest on the CPU."""
    loss_of = workload.loss_function(dist.get_rank())
    if system == "zero3":
        return _zero3_step(workload.model(), loss_of, workload.train)
    model = _wrap(system, workload.model(), workload.block)
    if not workload.train:
        return torch.no_grad()(lambda: loss_of(model).item())
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)

    def step() -> float:
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        for parameter in parameters:
            parameter.grad = None
        return loss.item()

    return step
