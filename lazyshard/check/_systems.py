"""Each data-parallel system's standard recipe, as a training step."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import lazyshard
from lazyshard.check import _devices
from lazyshard.check._workload import Workload

Step = Callable[[], float]  # Returns the loss.


class System(NamedTuple):
    make_step: Callable[[Workload], Step]
    package: str = "torch"  # Imported before memory is counted.


def blocks_of(model: nn.Module, workload: Workload) -> list[nn.Module]:
    return [module for module in model.modules() if type(module).__name__ == workload.block]


def _ddp(model: nn.Module, workload: Workload) -> nn.Module:
    return nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=True, find_unused_parameters=workload.block == "Experts"
    )


def _fsdp2(model: nn.Module, workload: Workload) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(_devices.current().type, (dist.get_world_size(),))
    for module in (*blocks_of(model, workload), model):
        fully_shard(module, mesh=mesh)
    return model


def _lazyshard(model: nn.Module, _: Workload) -> nn.Module:
    return lazyshard.shard(model)


def make_step(wrap: Callable[[nn.Module, Workload], nn.Module], workload: Workload) -> Step:
    loss_of = workload.loss_function(dist.get_rank())
    model = wrap(workload.model().to(_devices.current()), workload)
    forward = torch.compile(model) if workload.is_compiled else model
    if not workload.train:
        return torch.no_grad()(lambda: loss_of(forward).item())
    parameters, optimizers = list(model.parameters()), workload.optimizers(model)

    def step() -> float:
        loss = loss_of(forward)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        for parameter in parameters:
            parameter.grad = None
        return loss.item()

    return step


SYSTEMS = {
    "ddp": System(partial(make_step, _ddp)),
    "fsdp2": System(partial(make_step, _fsdp2), "torch.distributed.fsdp"),
    "lazyshard": System(partial(make_step, _lazyshard), "lazyshard"),
}
