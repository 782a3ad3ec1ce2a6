"""Adapts the well-known methods of modules that read parameters through raw pointers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from lazyshard import _compat
from lazyshard._core.tensor import is_lazy
from lazyshard._core.wrappers import holds_shards, is_wrapper
from lazyshard._module.host_copies import on_host, weights_to_save
from lazyshard._module.summon import summon_full_params
from lazyshard._patches import exports
from lazyshard._patches.patch import Function

_wrappers: set[Function] = set()


def _adapter_of(method: Function) -> Callable[[Function], Function]:
    def remember(wrapper: Function) -> Function:
        _wrappers.add(wrapper)
        return functools.wraps(method)(wrapper)

    return remember


def with_weights_on_host(method: Function) -> Function:
    signature = inspect.signature(method)

    @_adapter_of(method)
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not any(map(holds_shards, self.parameters())):
            return method(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        if exports.can_stream(method) and not any(map(is_wrapper, self.parameters())):
            with exports.while_streaming():
                return method(self, *args, **kwargs)
        if "state_dict" in signature.parameters:
            bound.arguments["state_dict"] = weights_to_save(self, bound.arguments.get("state_dict"))
            return method(*bound.args, **bound.kwargs)
        if hasattr(self, "peft_config"):  # It takes one among its keywords.
            kwargs["state_dict"] = weights_to_save(self, kwargs.get("state_dict"))
            return method(self, *args, **kwargs)
        with summon_full_params(self, writeback=False, offload_to_cpu=True):
            return method(self, *args, **kwargs)

    return wrapper


def _with_result_on_host(method: Function) -> Function:
    @_adapter_of(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        return result if exports.is_streaming() else on_host(result)

    return wrapper


def _skipped_if_lazy(method: Function) -> Function:
    @_adapter_of(method)
    def wrapper(self: nn.Module) -> None:
        if not any(map(is_lazy, self.parameters())):  # Under mixed precision they are casts.
            method(self)

    return wrapper


_ADAPTERS = {
    "save_pretrained": with_weights_on_host,  # It also finds ties by pointer.
    "gather_sharded_state_dict_for_save": _with_result_on_host,  # Transformers', within that.
    "flatten_parameters": _skipped_if_lazy,  # cuDNN's wish for one buffer of all weights.
}


def _adapt_class(cls: type) -> None:
    for name, adapter in _ADAPTERS.items():
        method = vars(cls).get(name)
        if callable(method) and method not in _wrappers:
            setattr(cls, name, adapter(method))


def adapt(root: nn.Module) -> None:
    """Adapts the classes, not the instances, so that a model still copies and pickles."""
    for kind in {type(module) for _, module in _compat.walk(root)}:
        for cls in kind.__mro__:
            _adapt_class(cls)
