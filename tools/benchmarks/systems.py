"""The systems that are raced: those of `lazyshard.check`, and some more."""

import os
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

import lazyshard
from lazyshard.check import _devices, _systems
from lazyshard.check._systems import Step, System
from lazyshard.check._workload import Workload, adamw


def _local(model: nn.Module, _: Workload) -> nn.Module:
    """One rank's compute, with no communication."""
    return model


def _fsdp1(model: nn.Module, workload: Workload) -> nn.Module:
    from torch.distributed import fsdp

    policy = fsdp.wrap.ModuleWrapPolicy({type(_systems.blocks_of(model, workload)[0])})
    return fsdp.FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=_devices.current()
    )


def _over_c10d(model: nn.Module, _: Workload) -> nn.Module:
    return lazyshard.shard(model, transport="c10d")


def _zero3_step(workload: Workload) -> Step:
    import deepspeed

    os.environ.update(RANK=str(dist.get_rank()), WORLD_SIZE=str(dist.get_world_size()))
    os.environ.setdefault("LOCAL_RANK", str(dist.get_rank()))
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": 3},
        "gradient_clipping": 0.0,
    }
    model, train = workload.model().to(_devices.current()), workload.train
    loss_of = workload.loss_function(dist.get_rank())
    optimizer = adamw(model.parameters()) if train else None
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def step() -> float:
        with torch.set_grad_enabled(train):
            loss = loss_of(engine)
        if train:
            engine.backward(loss)
            engine.step()
        return loss.item()

    return step


SYSTEMS = {
    "local": System(partial(_systems.make_step, _local)),
    "fsdp1": System(partial(_systems.make_step, _fsdp1), "torch.distributed.fsdp"),
    "zero3": System(_zero3_step, "deepspeed"),  # It needs DeepSpeed installed.
    **_systems.SYSTEMS,
    "lazyshard-c10d": System(partial(_systems.make_step, _over_c10d), "lazyshard"),
}


def can_run(system: str, workload: str) -> bool:
    """FSDP1 and ZeRO-3 leave Muon no matrices, and ZeRO-3 compiles in a way of its own."""
    return system not in {"muon": ["fsdp1", "zero3"], "compiled": ["zero3"]}.get(workload, [])
