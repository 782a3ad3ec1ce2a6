"""A part of a model that is sharded over fewer ranks than the rest, as experts are.

Each copy of the part serves the data of several of the model's ranks, so its gradient is a sum
over them. Scaling that makes its average the gradient of the mean of all the ranks' losses.
"""

import dataclasses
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
    key = id(part)
    _scalings[key] = _Scaling(weakref.ref(part, lambda _: _scalings.pop(key, None)), factor)
    hook_parameters(part)


def hook_parameters(part: nn.Module) -> None:
    """Again whenever it may have new ones."""
    if (scaling := _scalings.get(id(part))) is None:
        return
    factor = scaling.factor

    @unserializable_hook
    def scale(grad: torch.Tensor | None) -> torch.Tensor | None:
        with _compat.no_function_modes(), _compat.without_modes():
            return None if grad is None else grad * factor

    scaling.unhook()
    for p in part.parameters():
        if not nn.parameter.is_lazy(p) and (p.is_floating_point() or p.is_complex()):
            trains = p.requires_grad  # A frozen one may be trained later.
            scaling.hooks.append(p.requires_grad_().register_hook(scale))
            p.requires_grad_(trains)


def remove(root: nn.Module) -> None:
    for _, module in _compat.walk(root) if _scalings else ():
        if scaling := _scalings.pop(id(module), None):
            scaling.unhook()
