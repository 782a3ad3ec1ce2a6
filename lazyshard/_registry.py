"""Remembers how each model was sharded, so that parameters added later can follow."""

import dataclasses
import gc
import logging
import weakref
from collections.abc import Iterator

import torch
from torch import nn

from lazyshard import _native, _torch_internals
from lazyshard._tensor import mark_sharded

Named = dict[str, torch.Tensor]

_log = logging.getLogger("lazyshard")


def _must_stay_whole(module: nn.Module) -> bool:
    """These need sparse gradients, or write their weight in forward with rank-local indices."""
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) and (
        module.sparse or module.max_norm is not None
    )


@dataclasses.dataclass
class Sharding:
    """The arguments of one call to `shard`."""

    group_name: str
    transport: str
    max_gathered_bytes: int | None
    timeout_ms: int | None
    ignored_parameters: list[torch.Tensor]
    ignored_modules: weakref.WeakSet[nn.Module]
    model_id: int | None = None
    replica_ids: frozenset[int] = frozenset()

    def split(self, root: nn.Module) -> tuple[Named, Named]:
        """The parameters to shard and those that stay whole, each once, in registration order."""
        found: dict[int, tuple[str, torch.Tensor]] = {}
        ignored = {id(parameter) for parameter in self.ignored_parameters}
        ignored.update(id(p) for module in self.ignored_modules for p in module.parameters())
        whole: set[int] = set()
        visited: set[int] = set()
        todo = [("", root)]
        while todo:
            prefix, module = todo.pop()
            if id(module) in visited:
                continue
            visited.add(id(module))
            parameters, children = _torch_internals.own_members(module)
            for name, parameter in parameters.items():
                if parameter is not None and id(parameter) not in ignored:
                    found.setdefault(id(parameter), (prefix + name, parameter))
            if parameters and _must_stay_whole(module):
                whole.update(map(id, parameters.values()))
            for name, child in reversed(children.items()):
                if child is not None:
                    todo.append((f"{prefix}{name}.", child))

        sharded: Named = {}
        replicas: Named = {}
        for key, (name, parameter) in found.items():
            if not nn.parameter.is_lazy(parameter):
                (replicas if key in whole else sharded)[name] = parameter
        return sharded, replicas

    def apply(self, root: nn.Module, buffers: Named) -> None:
        sharded, replicas = self.split(root)
        lists = [
            items
            for named in (sharded, replicas, buffers)
            for items in ([*named], [*named.values()])
        ]
        options = self.transport, self.max_gathered_bytes, self.timeout_ms, self.model_id
        self.model_id, fallback = _native.call("_shard_model", *lists, self.group_name, *options)
        self.replica_ids = frozenset(map(id, replicas.values()))
        if fallback:
            _log.info("using the c10d transport, not shared memory, since %s", fallback)
        for parameter in sharded.values():
            if isinstance(parameter, nn.Parameter):
                mark_sharded(parameter)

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
    for module in root.modules():
        _models.pop(id(module), None)


def leave_alone(part: nn.Module) -> None:
    """Keeps the models that contain `part` from sharding it again."""
    for root, sharding in _live():
        if any(module is part for module in root.modules()):
            sharding.ignored_modules.add(part)


def _live() -> Iterator[tuple[nn.Module, Sharding]]:
    for reference, sharding in list(_models.values()):
        if (root := reference()) is not None:
            yield root, sharding


def adopt_new_parameters() -> None:
    if not any(sharding.is_outdated(root) for root, sharding in _live()):
        return
    gc.collect()  # A model that is garbage must be gone on every rank, not only on some.
    for root, sharding in _live():
        if sharding.is_outdated(root):
            sharding.apply(root, buffers={})
