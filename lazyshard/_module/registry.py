"""Remembers how each model was sharded, so that parameters added later can follow."""

import gc
import weakref
from collections.abc import Iterator

import torch.distributed as dist
from torch import nn

from lazyshard import _compat
from lazyshard._core.wrappers import holds_shards
from lazyshard._module import forward
from lazyshard._module.sharding import Sharding

# By id, since a module may define its own equality. Oldest first: all ranks share that order.
_models: dict[int, tuple[weakref.ref[nn.Module], Sharding]] = {}


def remember(root: nn.Module, sharding: Sharding) -> None:
    forget(root)
    key = id(root)
    _models[key] = weakref.ref(root, lambda _: _models.pop(key, None)), sharding


def forget(root: nn.Module) -> None:
    """Forgets `root` and the models inside it."""
    for _, module in _compat.walk(root) if _models else ():
        _models.pop(id(module), None)


def leave_alone(part: nn.Module) -> None:
    """Keeps the models that contain `part` from sharding it again."""
    for root, sharding in live():
        if any(module is part for module in root.modules()):
            sharding.ignored_modules.add(part)


def inside(root: nn.Module) -> list[tuple[nn.Module, Sharding]]:
    """The models that are parts of `root`."""
    parts = {id(module) for _, module in _compat.walk(root) if module is not root}
    return [(model, sharding) for model, sharding in live() if id(model) in parts]


def live() -> Iterator[tuple[nn.Module, Sharding]]:
    for reference, sharding in list(_models.values()):
        if (root := reference()) is not None:
            yield root, sharding


def sharding_of(part: nn.Module) -> Sharding | None:
    """That of the model which `part` is, is inside, or wraps."""
    for root, sharding in sorted(live(), key=lambda model: model[0] is not part):
        if any(m is part for m in root.modules()) or any(m is root for m in part.modules()):
            return sharding
    return None


def is_outdated() -> bool:
    return any(sharding.is_outdated(root) for root, sharding in live())


def adopt_new_parameters() -> None:
    if not is_outdated():
        return
    gc.collect()  # A model that is garbage must be gone on every rank, not only on some.
    for root, sharding in live():
        if sharding.is_outdated(root):
            try:
                sharding.apply(root, buffers={}, device=None)
            except dist.DistError as error:
                plain = (name for name, p in sharding.split(root)[0].items() if not holds_shards(p))
                if (name := next(plain, None)) is None:
                    raise
                raise dist.DistError(
                    f"{error} This rank had added, moved, cast or resized '{name}'."
                ) from None
            forward.adapt(root, sharding.policy)
