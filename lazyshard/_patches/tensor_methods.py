"""The few tensor methods that bypass the dispatcher, taught to read a sharded tensor.

Views, gradients and optimizer state come back from C++ as plain `torch.Tensor`, so these go on that
class. Plain tensors behave as before.
"""

import copy
from typing import Any

import torch
from torch import nn

from lazyshard import _compat, _native
from lazyshard._core.nested import Convert
from lazyshard._core.tensor import ShardedTensor, full_tensor, is_lazy, is_sharded
from lazyshard._patches.method_patch import standing_for
from lazyshard._patches.patch import Function


def stand_in(tensor: torch.Tensor, copy_of: Convert = full_tensor) -> torch.Tensor:
    """What `tensor` would be if it were not sharded: its type, flags and attributes."""
    with _compat.Unobserved():
        plain = copy_of(tensor)
        if isinstance(tensor, nn.Parameter):
            kind = getattr(tensor, "_plain_parameter_type", type(tensor))
            plain = nn.Parameter(plain, requires_grad=False)
            plain.__class__ = kind
        plain.requires_grad_(tensor.requires_grad)
    vars(plain).update(vars(tensor))
    vars(plain).pop(_compat.PARAMETER_MARK, None)
    return plain


def _on_stand_in(name: str) -> Function:
    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(stand_in(self), name)(*args, **kwargs)

    return method


def _on_empty(name: str) -> Function:
    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        with _compat.Unobserved():
            empty = torch.empty(0, dtype=self.dtype, device=self.device)
        return getattr(empty, name)(*args, **kwargs)

    return method


def _numpy(self: torch.Tensor, **kwargs: Any) -> Any:
    array = stand_in(self).numpy(**kwargs)
    array.flags.writeable = False  # It is a copy: a write would be lost without a word.
    return array


def _repr(self: torch.Tensor, *, tensor_contents: str | None = None) -> str:
    if self.grad_fn is None:
        return repr(stand_in(self))
    contents = tensor_contents or _compat.format_elements(full_tensor(self))
    return str(_originals["__repr__"](self, tensor_contents=contents))


def _deepcopy(self: torch.Tensor, memo: dict[int, Any]) -> Any:
    if not self.is_leaf:
        return _originals["__deepcopy__"](self, memo)  # torch's own error.
    plain = stand_in(self)
    if (
        isinstance(plain, nn.Parameter)
        and type(plain).__deepcopy__ is not nn.Parameter.__deepcopy__
    ):
        memo.setdefault(id(memo), []).append(plain)  # Its id must not be used again meanwhile.
        return plain.__deepcopy__(memo)
    memo[id(self)] = plain
    attributes = dict(vars(plain))
    vars(plain).clear()
    if not isinstance(plain, nn.Parameter):  # A parameter's copy has its data alone.
        vars(plain).update(copy.deepcopy(attributes, memo))
        plain.grad = copy.deepcopy(self.grad, memo)
    return plain


REPLACEMENTS: dict[str, Function] = {
    "__deepcopy__": _deepcopy,
    "__reduce_ex__": lambda self, protocol: stand_in(self).__reduce_ex__(protocol),
    "__repr__": _repr,
    "new": _on_empty("new"),
    "new_tensor": _on_empty("new_tensor"),
    "numpy": _numpy,
    "tolist": _on_stand_in("tolist"),
}
_originals: dict[str, Function] = {}


def reading(name: str, original: Function) -> Function:
    replacement = REPLACEMENTS[name]
    _originals[name] = original

    def method(self: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if not is_lazy(self):
            return original(self, *args, **kwargs)
        if is_sharded(self):
            return replacement(self, *args, **kwargs)
        _native.make_cast_plain(self)
        return original(self, *args, **kwargs)

    return standing_for(original, method)


def put_first_on_sharded_tensors() -> None:
    """Ahead of a parameter subclass's own, and for what torch does only for its exact types."""
    for name in ("__reduce_ex__", "__repr__"):
        setattr(ShardedTensor, name, getattr(torch.Tensor, name))
    ShardedTensor.__deepcopy__ = _deepcopy  # type: ignore[method-assign,assignment]
    ShardedTensor.__format__ = _on_stand_in("__format__")  # type: ignore[method-assign]
