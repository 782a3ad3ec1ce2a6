"""Races lazyshard and FSDP2 beside tensor parallelism on a 2 x 2 mesh, and under QLoRA.

Exits with 1 if either fails, or if they disagree on the loss.
"""

import argparse
import dataclasses
import importlib
import sys
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, parallel

import lazyshard
from benchmarks.workloads import SYNTHETIC
from lazyshard.check import _devices
from lazyshard.check._race import Race, as_table
from lazyshard.check._systems import Step, System, blocks_of
from lazyshard.check._workload import Workload, adamw

Prepare = Callable[[nn.Module, list[nn.Module]], DeviceMesh]  # Returns what to shard over.
RANK = 8  # Of the adapters.


class Adapted(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        sizes = layer.in_features, layer.out_features
        self.base = importlib.import_module("bitsandbytes").nn.Linear4bit(
            *sizes,
            bias=False,
            quant_type="nf4",
            quant_storage=torch.float32,  # FSDP2 needs that.
        )
        self.base.load_state_dict({"weight": layer.weight})
        self.down = nn.Linear(sizes[0], RANK, bias=False)
        self.up = nn.Linear(RANK, sizes[1], bias=False)
        self.to(layer.weight.device)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.base(x) + self.up(self.down(x))
        return out


def _quantize(model: nn.Module, blocks: list[nn.Module]) -> DeviceMesh:
    model.requires_grad_(False)
    for block in blocks:
        for name, layer in block.named_children():
            if isinstance(layer, nn.Linear):
                setattr(block, name, Adapted(layer))
    return dist.init_device_mesh(_devices.current().type, (dist.get_world_size(),))


def _parallelize(_: nn.Module, blocks: list[nn.Module]) -> DeviceMesh:
    mesh = dist.init_device_mesh(_devices.current().type, (2, 2), mesh_dim_names=("dp", "tp"))
    plan = {
        "qkv": parallel.ColwiseParallel(output_layouts=Replicate()),
        "proj": parallel.RowwiseParallel(input_layouts=Replicate()),
        "up": parallel.ColwiseParallel(),
        "down": parallel.RowwiseParallel(),
    }
    for block in blocks:
        parallel.parallelize_module(block, mesh["tp"], plan)
    return mesh["dp"]


def _make_step(prepare: Prepare, transport: str | None, workload: Workload) -> Step:
    """With no transport, under FSDP2."""
    model = workload.model().to(_devices.current())
    blocks = blocks_of(model, workload)
    mesh = prepare(model, blocks)
    if transport:
        lazyshard.shard(model, group=mesh, transport=transport)
    for module in () if transport else (*blocks, model):
        fully_shard(module, mesh=mesh)
    by_mesh: dict[DeviceMesh | None, list[Tensor]] = {}  # A fused step takes one kind.
    for p in filter(lambda p: p.requires_grad, model.parameters()):
        by_mesh.setdefault(p.device_mesh if isinstance(p, DTensor) else None, []).append(p)
    groups = [{"params": parameters} for parameters in by_mesh.values()]
    optimizer = adamw(groups)
    loss_of = workload.loss_function(mesh.get_local_rank())

    def step() -> float:
        loss = loss_of(model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def _after_importing(package: str, build: Callable[[], nn.Module]) -> nn.Module:
    """So that the package is in the baseline of memory."""
    importlib.import_module(package)
    return build()


RACES = {"2x2": (_parallelize, 4, "torch"), "qlora": (_quantize, 2, "bitsandbytes")}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--race", nargs="+", choices=RACES, default=list(RACES))
    parser.add_argument("--workload", choices=list(SYNTHETIC)[:3], default="comm-heavy")
    parser.add_argument("--device", default="cpu", help="ranks share it if there are too few")
    args = parser.parse_args()
    try:
        device = _devices.parse(args.device)
    except ValueError as error:
        parser.error(str(error))
    failed = False
    for name in args.race:
        prepare, world, package = RACES[name]
        workload = SYNTHETIC[args.workload]
        build = partial(_after_importing, package, workload.build)
        systems = {
            "fsdp2": System(partial(_make_step, prepare, None)),
            "lazyshard": System(partial(_make_step, prepare, "auto"), "lazyshard"),
            "lazyshard-c10d": System(partial(_make_step, prepare, "c10d"), "lazyshard"),
        }
        race = Race(systems, dataclasses.replace(workload, build=build), world, device)
        race.measure_time()
        race.measure_memory()
        print(f"\n{name}, {args.workload}, {world} ranks on {device}\n{as_table(race.results)}")
        for result in race.results.values():
            failed |= not abs(result.loss / race.results["fsdp2"].loss - 1) < 1e-3
    return failed


if __name__ == "__main__":
    sys.exit(main())
