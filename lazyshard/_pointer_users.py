"""Well-known code that reads parameters through raw pointers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lazyshard._scopes import gathered
from lazyshard._tensor import full_tensor, is_lazy, is_sharded

Method = Callable[..., Any]

_wrappers: set[Method] = set()


def _with_parameters_gathered(method: Method) -> Method:
    def wrapper(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with gathered(self):
            return method(self, *args, **kwargs)

    return wrapper


def _skipped_if_sharded(method: Method) -> Method:
    def wrapper(self: nn.Module) -> None:
        if not any(is_sharded(parameter) for parameter in self.parameters()):
            method(self)

    return wrapper


_ADAPTERS = {
    "save_pretrained": _with_parameters_gathered,  # It also finds ties by pointer.
    "flatten_parameters": _skipped_if_sharded,  # cuDNN's wish for one buffer of all weights.
}


def adapt(root: nn.Module) -> None:
    """Adapts the classes, not the instances, so that a model still copies and pickles."""
    for cls in {base for module in root.modules() for base in type(module).__mro__}:
        for name, adapter in _ADAPTERS.items():
            method = vars(cls).get(name)
            if callable(method) and method not in _wrappers:
                wrapper = functools.wraps(method)(adapter(method))
                _wrappers.add(wrapper)
                setattr(cls, name, wrapper)


def run_compiled_graph(run: Method, inputs: list[Any], mutated: set[int]) -> Any:
    """Inductor's kernels get their inputs gathered, and write to copies that are written back."""
    lazy = {i: x for i, x in enumerate(inputs) if isinstance(x, torch.Tensor) and is_lazy(x)}
    if not lazy:
        return run(inputs)
    copies = {i: full_tensor(x) for i, x in lazy.items() if i in mutated and is_sharded(x)}
    for index, copy in copies.items():
        if copy.stride() != lazy[index].stride():
            raise RuntimeError(
                "lazyshard: compiled code cannot write to a strided part of a sharded tensor. "
                "Make that write outside torch.compile."
            )
        inputs[index] = copy
    with gathered(*(x for index, x in lazy.items() if index not in copies)):
        outputs = run(inputs)
    for index, copy in copies.items():
        lazy[index].data.copy_(copy)
    return outputs
