"""`ShardedTensor`, and the questions that can be asked of one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from lazyshard import _compat, _native
from lazyshard._compat import PARAMETER_MARK

_KEY_BITS: int = _native.key_bits()
_tensor_data: Any = torch.Tensor.data


# What a parameter was before this rank alone moved or cast it. It may yet come back.
_left = WeakIdKeyDictionary()


def has_left(parameter: torch.Tensor) -> bool:
    return not is_lazy(parameter) and parameter in _left


def _fits(old: torch.Tensor | None, new: torch.Tensor) -> bool:
    form = lambda t: (t.shape, t.dtype, t.device, t.layout)
    return old is not None and not new.is_nested and form(old) == form(new)


class ShardedTensor(torch.Tensor):
    """A tensor of which each rank stores a part. It has the whole tensor's shape and value.

    Sharded parameters, their state-dict entries and the results of `shard_tensor` have this type.
    Views, gradients and optimizer state are sharded too but are of type `torch.Tensor`, so test
    with `is_sharded`.
    """

    __torch_function__ = _compat.no_torch_function  # type: ignore[assignment]
    _plain_parameter_type: type[nn.Parameter] = nn.Parameter

    def __new__(cls, data: torch.Tensor, requires_grad: bool = True, **_: Any) -> Any:
        """Code that rebuilds a parameter as `type(p)(data)` gets an ordinary one."""
        return cls._plain_parameter_type(data, requires_grad)

    @property  # type: ignore[override]
    def data(self) -> torch.Tensor:
        data: torch.Tensor = _tensor_data.__get__(self)
        return data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if (
            isinstance(value, torch.Tensor)
            and _fits(_left.get(self), value)
            and not is_sharded(self)
        ):
            _native.rebind(self, _left.pop(self))
        if not (is_sharded(self) and isinstance(value, torch.Tensor)):
            _tensor_data.__set__(self, value)
            return
        with _compat.Unobserved():
            before = None if _fits(self, value) else _tensor_data.__get__(self)
        if _native.assign_data(self, value):
            _left.pop(self, None)
        else:
            _left[self] = before

    def detach(self) -> torch.Tensor:
        detached = super().detach()
        if type(detached) is torch.Tensor:
            detached.__class__ = ShardedTensor
        return detached


type_listeners: list[Callable[[type], None]] = []  # They hear of each new subclass.


@functools.cache
def _sharded_type(parameter_type: type[nn.Parameter]) -> type[ShardedTensor]:
    if parameter_type is nn.Parameter:
        return ShardedTensor
    members = {"_plain_parameter_type": parameter_type}
    # It keeps the name, by which PEFT and Transformers know a quantized weight.
    sharded = type(parameter_type.__name__, (ShardedTensor, parameter_type), members)
    for listener in type_listeners:
        listener(sharded)
    return sharded


def mark_sharded(parameter: nn.Parameter) -> None:
    _left.pop(parameter, None)
    if not isinstance(parameter, ShardedTensor):
        parameter.__class__ = _sharded_type(type(parameter))  # type: ignore[assignment]
        setattr(parameter, PARAMETER_MARK, True)


def mark_plain(tensor: torch.Tensor) -> None:
    if isinstance(tensor, ShardedTensor):
        is_parameter = vars(tensor).pop(PARAMETER_MARK, False)
        tensor.__class__ = tensor._plain_parameter_type if is_parameter else torch.Tensor  # type: ignore[assignment]


def is_lazy(tensor: torch.Tensor) -> bool:
    """A quick test that passes every sharded tensor and lazy cast, and no ordinary tensor."""
    return _compat.dispatch_key_bits(tensor) & _KEY_BITS != 0


def is_sharded(tensor: object) -> bool:
    """Whether `tensor` is a sharded tensor or a view of one."""
    return isinstance(tensor, torch.Tensor) and is_lazy(tensor) and _native.is_sharded(tensor)


def full_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """A plain copy of the whole value, outside autograd."""
    return _native.full_tensor(tensor)
