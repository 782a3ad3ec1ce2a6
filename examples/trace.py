"""Tracers and dispatch modes see a sharded model as the unsharded one.

torchrun --nproc-per-node 2 examples/trace.py
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import lazyshard


class Log(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        print("  ", op)
        return op(*args, **(kwargs or {}))


def main() -> None:
    model = lazyshard.shard(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2)))
    x = torch.ones(4, 8)
    if dist.is_initialized() and dist.get_rank() > 0:
        return  # These are reads, so one rank may make them alone.

    print("Ops, with no gather among them:")
    with Log():
        model(x)
    with FlopCounterMode(display=False) as counter:
        model(x)
    print("FLOPs:", counter.get_total_flops())
    print("make_fx:", make_fx(model)(x).code)
    print("torch.export:", torch.export.export(model, (x,)).graph_module.code)


if __name__ == "__main__":
    main()
