"""Adapts the well-known methods of modules that read parameters through raw pointers."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from lazyshard import _torch_internals
from lazyshard._host_copies import weights_to_save
from lazyshard._imports import when_imported
from lazyshard._summon import summon_full_params
from lazyshard._tensor import is_lazy, is_sharded

Method = Callable[..., Any]

_wrappers: set[Method] = set()


def _with_weights_on_host(method: Method) -> Method:
    signature = inspect.signature(method)

    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not any(map(is_sharded, self.parameters())):
            return method(self, *args, **kwargs)
        bound = signature.bind(self, *args, **kwargs)
        if "state_dict" in signature.parameters:
            bound.arguments["state_dict"] = weights_to_save(self, bound.arguments.get("state_dict"))
            return method(*bound.args, **bound.kwargs)
        if hasattr(self, "peft_config"):  # It takes one among its keywords.
            kwargs["state_dict"] = weights_to_save(self, kwargs.get("state_dict"))
            return method(self, *args, **kwargs)
        with summon_full_params(self, writeback=False, offload_to_cpu=True):
            return method(self, *args, **kwargs)

    return wrapper


def _skipped_if_lazy(method: Method) -> Method:
    def wrapper(self: nn.Module) -> None:
        if not any(map(is_lazy, self.parameters())):  # Under mixed precision they are casts.
            method(self)

    return wrapper


_ADAPTERS = {
    "save_pretrained": _with_weights_on_host,  # It also finds ties by pointer.
    "flatten_parameters": _skipped_if_lazy,  # cuDNN's wish for one buffer of all weights.
}


def _adapt_class(cls: type) -> None:
    for name, adapter in _ADAPTERS.items():
        method = vars(cls).get(name)
        if callable(method) and method not in _wrappers:
            wrapper = functools.wraps(method)(adapter(method))
            _wrappers.add(wrapper)
            setattr(cls, name, wrapper)


def adapt(root: nn.Module) -> None:
    """Adapts the classes, not the instances, so that a model still copies and pickles."""
    for kind in {type(module) for _, module in _torch_internals.walk(root)}:
        for cls in kind.__mro__:
            _adapt_class(cls)


def install() -> None:
    # PEFT may wrap a model that is sharded already.
    when_imported("peft.peft_model", lambda module: _adapt_class(module.PeftModel))
