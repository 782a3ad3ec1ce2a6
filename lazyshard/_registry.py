"""Remembers how each model was sharded, so that parameters added later can follow."""

import dataclasses
import gc
import logging
import time
import weakref
from collections.abc import Iterator

import torch
from torch import nn

from lazyshard import _forward, _groups, _native, _placement, _precision, _torch_internals
from lazyshard._options import Options
from lazyshard._tensor import is_sharded, mark_sharded
from lazyshard._whole_tensors import WholeTensors, must_stay_whole

Named = dict[str, torch.Tensor]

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
        whole: set[int] = set()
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
        whole = WholeTensors(replicas, buffers, device, precision.buffer_dtype)
        specs, _ = _placement.match_specs(root, options.specs)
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
                index: _placement.as_numbers(specs[id(p)][1], self.grid, specs[id(p)][0])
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


# By id, since a module may define its own equality. Oldest first: all ranks share that order.
_models: dict[int, tuple[weakref.ref[nn.Module], Sharding]] = {}


def remember(root: nn.Module, sharding: Sharding) -> None:
    forget(root)
    key = id(root)
    _models[key] = weakref.ref(root, lambda _: _models.pop(key, None)), sharding


def forget(root: nn.Module) -> None:
    """Forgets `root` and the models inside it."""
    for _, module in _torch_internals.walk(root) if _models else ():
        _models.pop(id(module), None)


def leave_alone(part: nn.Module) -> None:
    """Keeps the models that contain `part` from sharding it again."""
    for root, sharding in live():
        if any(module is part for module in root.modules()):
            sharding.ignored_modules.add(part)


def live() -> Iterator[tuple[nn.Module, Sharding]]:
    for reference, sharding in list(_models.values()):
        if (root := reference()) is not None:
            yield root, sharding


def sharding_of(part: nn.Module) -> Sharding | None:
    """That of the model which `part` is, is inside, or wraps."""
    for root, sharding in live():
        if any(m is part for m in root.modules()) or any(m is root for m in part.modules()):
            return sharding
    return None


def adopt_new_parameters() -> None:
    if not any(sharding.is_outdated(root) for root, sharding in live()):
        return
    gc.collect()  # A model that is garbage must be gone on every rank, not only on some.
    for root, sharding in live():
        if sharding.is_outdated(root):
            sharding.apply(root, buffers={}, device=None)
            _forward.adapt(root, sharding.policy)
