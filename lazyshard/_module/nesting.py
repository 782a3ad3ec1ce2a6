"""A part of a model that is sharded over fewer ranks than the rest, as experts are.

Each copy of the part serves the data of several of the model's ranks, so its gradient is a sum
over them. Scaling that makes its average the gradient of the mean of all the ranks' losses.
"""

import dataclasses
import warnings
import weakref

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from lazyshard import _compat


@dataclasses.dataclass
class _Scaling:
    part: weakref.ref[nn.Module]
    factor: float
    hooks: list[RemovableHandle] = dataclasses.field(default_factory=list)

    def unhook(self) -> None:
        while self.hooks:
            self.hooks.pop().remove()


_scalings: dict[int, _Scaling] = {}  # By the part's id.


def scale_gradients(part: nn.Module, factor: float) -> None:
    remove(part)
    if factor == 1:
        return
    if not any(map(_compat.is_dtensor, part.parameters())):
        warnings.warn(
            f"lazyshard: a {type(part).__name__} in this model is sharded over fewer ranks, so it "
            "is taken for experts, which differ between those groups and are not averaged across "
            "them. If it is one layer for all ranks, call lazyshard.unshard on it first.",
            stacklevel=3,
        )
    key = id(part)
    _scalings[key] = _Scaling(weakref.ref(part, lambda _: _scalings.pop(key, None)), factor)


def hook_all() -> None:
    """Before each backward: `Module.to` loses a DTensor's hooks, and a part may have new ones."""
    for scaling in list(_scalings.values()):
        if (part := scaling.part()) is not None:
            _hook_parameters(part, scaling)


def _hook_parameters(part: nn.Module, scaling: _Scaling) -> None:
    factor = scaling.factor

    @unserializable_hook
    def scale(grad: torch.Tensor | None) -> torch.Tensor | None:
        with _compat.no_function_modes(), _compat.without_modes():
            return None if grad is None else grad * factor

    scaling.unhook()
    for p in part.parameters():
        if not nn.parameter.is_lazy(p) and p.requires_grad:
            scaling.hooks.append(p.register_hook(scale))
            _compat.reattach_hooks(p)


def remove(root: nn.Module) -> None:
    for _, module in _compat.walk(root) if _scalings else ():
        if scaling := _scalings.pop(id(module), None):
            scaling.unhook()
