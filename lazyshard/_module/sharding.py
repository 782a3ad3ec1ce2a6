"""One model's sharding: finds its tensors, and hands them to the native library."""

import dataclasses
import logging
import time
import weakref

import torch
from torch import nn

from lazyshard import _compat, _native
from lazyshard._core import groups, wrappers
from lazyshard._core.tensor import has_left, is_sharded, mark_sharded
from lazyshard._module import flat_buffers, forward, quantized, wrapped
from lazyshard._module.options import Options
from lazyshard._module.precision import Casts, uncast_ids
from lazyshard._module.specs import as_native, match_specs
from lazyshard._module.whole_tensors import Named, WholeTensors, must_stay_whole

_log = logging.getLogger("lazyshard")


def _each_once(tensors: Named) -> Named:
    """Wrappers may share an inner tensor."""
    first_names = {id(tensor): name for name, tensor in reversed(tensors.items())}
    return {name: tensor for name, tensor in tensors.items() if first_names[id(tensor)] == name}


@dataclasses.dataclass
class Sharding:
    """The arguments of one call to `shard`."""

    grid: groups.Grid
    options: Options
    ignored_tensors: list[torch.Tensor]
    ignored_modules: weakref.WeakSet[nn.Module]
    ignored_names: frozenset[str] = frozenset()  # Whatever parameters come to have them.
    model_id: int | None = None
    replica_ids: frozenset[int] = frozenset()
    view_ids: frozenset[int] = frozenset()  # Of parameters that are views of a flat buffer.
    started_ns: int = dataclasses.field(default_factory=time.monotonic_ns)
    policy: forward.Policy = dataclasses.field(default_factory=forward.Policy)

    @property
    def rows(self) -> list[list[int]]:
        """The ranks of each split each tensor among them."""
        if self.options.native["strategy"] == "no_shard":
            return [[rank] for rank in self.grid.rows[0]]
        return self.grid.rows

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
        for prefix, module in _compat.walk(root):
            if not (parameters := _compat.own_parameters(module)):
                continue
            for name, parameter in parameters.items():
                if parameter is None or id(parameter) in seen or nn.parameter.is_lazy(parameter):
                    continue
                seen.add(id(parameter))
                if prefix + name not in self.ignored_names:
                    sharded[prefix + name] = parameter
            if must_stay_whole(module):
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
        casts = None if dtype is None else Casts(dtype, self.ignored_ids)
        self.policy = forward.Policy(device, casts, blanks)
        forward.restore(root)
        forward.adapt(root, self.policy)

    def apply(self, root: nn.Module, buffers: Named, device: torch.device | None) -> Named:
        """Returns the buffers and whole parameters that have no values yet."""
        options, precision = self.options, self.options.precision
        sharded, replicas = self.split(root)
        wrapped.check(sharded, self.grid, device)
        quantized.move_scales(root, sharded, device)
        views = flat_buffers.find_views(root, sharded, device)
        flat_buffers.warn_of(views)
        # A model that is all views still has its gradients reduced in buckets, as private tensors.
        borrowed = [(p, p.data) for p in sharded.values()] if len(views) == len(sharded) else []
        if views and not borrowed:
            self.view_ids |= {id(sharded[name]) for name in views}
            sharded, replicas = self.split(root)
        whole = WholeTensors(replicas, buffers, device, precision.buffer_dtype)
        specs, _ = match_specs(root, options.specs)
        uncast = uncast_ids(root, precision)
        native = options.native.copy()
        native["device"] = device
        carriers = {id(wrappers.carrier_of(p)): p for p in sharded.values()}
        stored = _each_once(wrappers.named_inner(sharded))
        native["specs"], keep_dtype = {}, []
        for index, (name, tensor) in enumerate(stored.items()):
            owner = carriers.get(id(tensor))  # Scales and the like have none.
            if id(owner) in specs:
                native["specs"][name] = as_native(specs[id(owner)])
            if owner is None or id(owner) in uncast or wrappers.is_quantized(owner):
                keep_dtype.append(index)
        with quantized.keeping_aliases(root):
            self.model_id, fallback = _native.shard_model(
                self.grid.names,
                self.model_id,
                stored,
                keep_dtype,
                whole.replicas,
                whole.buffers,
                native,
            )
        for parameter, buffer in borrowed:
            _native.borrow_buffer(parameter, buffer)
        self.replica_ids = frozenset(map(id, replicas.values()))
        if fallback:
            _log.info("using the c10d transport, not shared memory, since %s", fallback)
        for parameter in sharded.values():
            if isinstance(parameter, nn.Parameter) and not wrappers.is_wrapper(parameter):
                mark_sharded(parameter)
        wrapped.note_sharded(root)
        return whole.settle(root)

    def is_outdated(self, root: nn.Module) -> bool:
        sharded, replicas = self.split(root)
        # A frozen one that this rank alone has reshaped concerns no other.
        shared = wrappers.inner(p for p in sharded.values() if p.requires_grad or not has_left(p))
        if not _native.needs_regrouping(shared) and self.replica_ids.issuperset(
            map(id, replicas.values())
        ):
            return False
        # A move to the meta device disposes of a model; functional_call lends it other tensors.
        return all(isinstance(p, nn.Parameter) and not p.is_meta for p in sharded.values())
