"""One model's sharding: finds its tensors, and hands them to the native library."""

import dataclasses
import logging
import time
import weakref

import torch
from torch import nn

from lazyshard import (
    _flat_buffers,
    _forward,
    _groups,
    _native,
    _precision,
    _specs,
    _torch_internals,
)
from lazyshard._options import Options
from lazyshard._tensor import is_sharded, mark_sharded
from lazyshard._whole_tensors import Named, WholeTensors, must_stay_whole

_log = logging.getLogger("lazyshard")


@dataclasses.dataclass
class Sharding:
    """The arguments of one call to `shard`."""

    grid: _groups.Grid
    options: Options
    ignored_tensors: list[torch.Tensor]
    ignored_modules: weakref.WeakSet[nn.Module]
    model_id: int | None = None
    replica_ids: frozenset[int] = frozenset()
    view_ids: frozenset[int] = frozenset()  # Of parameters that are views of a flat buffer.
    started_ns: int = dataclasses.field(default_factory=time.monotonic_ns)
    policy: _forward.Policy = dataclasses.field(default_factory=_forward.Policy)

    def ignored_ids(self) -> set[int]:
        ignored = set(map(id, self.ignored_tensors))
        for module in self.ignored_modules:
            ignored.update(map(id, (*module.parameters(), *module.buffers())))
        return ignored

    def split(self, root: nn.Module) -> tuple[Named, Named]:
        """The parameters to shard and those that stay whole, each once, in registration order."""
        sharded: Named = {}
        seen = self.ignored_ids()
        whole = set(self.view_ids)
        for prefix, module in _torch_internals.walk(root):
            parameters = _torch_internals.own_parameters(module)
            for name, parameter in parameters.items():
                if parameter is None or id(parameter) in seen or nn.parameter.is_lazy(parameter):
                    continue
                seen.add(id(parameter))
                sharded[prefix + name] = parameter
            if parameters and must_stay_whole(module):
                whole.update(map(id, parameters.values()))
        replicas = {name: p for name, p in sharded.items() if id(p) in whole} if whole else {}
        for name in replicas:
            del sharded[name]
        return sharded, replicas

    def start(self, root: nn.Module, device: torch.device | None) -> None:
        precision = self.options.precision
        ignored = self.ignored_ids()
        buffers = {
            name: buffer
            for name, buffer in root.named_buffers()
            if id(buffer) not in ignored and not is_sharded(buffer)
        }
        blanks = self.apply(root, buffers, device)
        dtype = precision.param_dtype
        casts = None if dtype is None else _precision.Casts(dtype, self.ignored_ids)
        self.policy = _forward.Policy(device, casts, blanks)
        _forward.restore(root)
        _forward.adapt(root, self.policy)

    def apply(self, root: nn.Module, buffers: Named, device: torch.device | None) -> Named:
        """Returns the buffers and whole parameters that have no values yet."""
        options, precision = self.options, self.options.precision
        sharded, replicas = self.split(root)
        if views := _flat_buffers.find_views(root, sharded, device):
            _flat_buffers.warn_of(views)
            self.view_ids |= {id(sharded[name]) for name in views}
            sharded, replicas = self.split(root)
        whole = WholeTensors(replicas, buffers, device, precision.buffer_dtype)
        specs, _ = _specs.match_specs(root, options.specs)
        uncast = _precision.uncast_ids(root, precision)
        lists = [
            items
            for named in (sharded, whole.replicas, whole.buffers)
            for items in ([*named], [*named.values()])
        ]
        self.model_id, fallback = _native.call(
            "_shard_model",
            *lists,
            self.grid.lines,
            {
                index: _specs.as_numbers(specs[id(p)][1], self.grid, specs[id(p)][0])
                for index, p in enumerate(sharded.values() if specs else ())
                if id(p) in specs
            },
            [
                index
                for index, p in enumerate(sharded.values() if uncast else ())
                if id(p) in uncast
            ],
            device,
            precision.param_dtype,
            precision.reduce_dtype,
            options.cpu_offload,
            options.strategy == "shard_grad_op",
            options.transport,
            options.max_gathered_bytes,
            options.timeout_ms,
            self.model_id,
        )
        self.replica_ids = frozenset(map(id, replicas.values()))
        if fallback:
            _log.info("using the c10d transport, not shared memory, since %s", fallback)
        for parameter in sharded.values():
            if isinstance(parameter, nn.Parameter):
                mark_sharded(parameter)
        return whole.settle(root)

    def is_outdated(self, root: nn.Module) -> bool:
        sharded, replicas = self.split(root)
        if _native.call("_are_seated", [*sharded.values()]) and self.replica_ids.issuperset(
            map(id, replicas.values())
        ):
            return False
        # A move to the meta device disposes of a model; functional_call lends it other tensors.
        return all(isinstance(p, nn.Parameter) and not p.is_meta for p in sharded.values())
