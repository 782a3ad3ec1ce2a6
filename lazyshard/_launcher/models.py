"""The launcher's changes to how models reach a device."""

import functools
import os
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lazyshard import _compat
from lazyshard._core import groups
from lazyshard._ddp import parking, sharding
from lazyshard._patches.patch import Function

_has_started_group = False
_is_loading = False


def parking_large(to: Function) -> Function:
    @functools.wraps(to)
    def park_then_move(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        device, dtype, memory_format = _compat.parse_to(*args, **kwargs)
        if device is not None and device.type in ("cpu", "meta"):
            parking.take_to_host(self)
        elif device is not None and parking.is_too_large(self, device, dtype):
            to(self, dtype=dtype, **({"memory_format": memory_format} if memory_format else {}))
            parking.park(self, device)
        return to(self, *args, **kwargs)

    return park_then_move


def by_way_of_to(cuda: Function) -> Function:
    @functools.wraps(cuda)
    def park_then_move(self: nn.Module, device: Any = None) -> Any:
        target = (
            torch.device("cuda", device)
            if isinstance(device, int)
            else torch.device(device or "cuda")
        )
        if parking.is_too_large(self, target, None):
            parking.park(self, target)
        return cuda(self, device)

    return park_then_move


def unparking(cpu: Function) -> Function:
    @functools.wraps(cpu)
    def unpark_then_move(self: nn.Module) -> Any:
        parking.take_to_host(self)
        return cpu(self)

    return unpark_then_move


def sharding_the_unwrapped(prepare: Function) -> Function:
    """Accelerate gives no wrapper to a model that is frozen, or is only to be evaluated."""

    @functools.wraps(prepare)
    def prepare_then_shard(self: Any, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        prepared = prepare(self, model, *args, **kwargs)
        is_data_parallel = self.distributed_type.value.startswith("MULTI_")
        has_wrapper = any(
            isinstance(m, nn.parallel.DistributedDataParallel) for m in prepared.modules()
        )
        if is_data_parallel and not has_wrapper and next(model.parameters(), None) is not None:
            sharding.shard_for_ddp(model, None, {}, keeps_parameters=True, keeps_buffers=True)
        return prepared

    return prepare_then_shard


def sharding_on_load(from_pretrained: Any) -> Any:
    stock = from_pretrained.__func__

    @functools.wraps(stock)
    def load(cls: type, *args: Any, **kwargs: Any) -> Any:
        from lazyshard.hf import _pretrained

        global _has_started_group, _is_loading
        is_launched = dist.is_initialized() or {"RANK", "WORLD_SIZE"} <= os.environ.keys()
        if not is_launched:
            warnings.warn(
                "lazyshard: this model loads whole, since no process group has been started and "
                "RANK is not set. Start the ranks with torchrun, or load it once they are up.",
                stacklevel=2,
            )
        if _is_loading or not is_launched:
            return stock(cls, *args, **kwargs)
        if not dist.is_initialized():
            device = torch.accelerator.current_accelerator(check_available=True)
            groups.start_default_group(device or torch.device("cpu"))
            _has_started_group = True
        try:
            _is_loading = True
            options = sharding.default_options(None)
            result = _pretrained.load_sharded(functools.partial(stock, cls, *args), options, kwargs)
        finally:
            _is_loading = False
        sharding.hand_over(result[0] if isinstance(result, tuple) else result, moves_inputs=False)
        return result

    return classmethod(load)


def unless_started(init_process_group: Function) -> Function:
    """A model that is loaded first needs the group first."""

    @functools.wraps(init_process_group)
    def start(*args: Any, **kwargs: Any) -> None:
        global _has_started_group
        if not (_has_started_group and dist.is_initialized()):
            init_process_group(*args, **kwargs)
        elif args[1:] or kwargs.keys() - {"backend", "init_method", "rank", "world_size"}:
            warnings.warn(
                "lazyshard: --from-pretrained has started the process group already, without "
                f"{', '.join(kwargs) or 'these arguments'}. Start it before loading.",
                stacklevel=2,
            )
        _has_started_group = False

    return start
