"""Well-known code that reads parameters through raw pointers."""

import copy
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lazyshard import _inputs, _torch_internals
from lazyshard._imports import when_imported
from lazyshard._scopes import gathered
from lazyshard._summon import summon_full_params
from lazyshard._tensor import full_tensor, is_lazy, is_sharded

Method = Callable[..., Any]

_wrappers: set[Method] = set()


def on_host(tree: Any) -> Any:
    """With whole host copies for sharded tensors, gathered one by one. Tied ones stay tied."""
    copies: dict[Any, torch.Tensor] = {}

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if not is_sharded(tensor):
            return tensor
        if (key := _torch_internals.view_id(tensor)) not in copies:
            copies[key] = tensor.detach().to("cpu", copy=True)
        return copies[key]

    return _inputs.map_tensors(tree, convert)


def _frozen_base(model: nn.Module) -> set[str]:
    """The entries of a PEFT model that its adapters' files cannot hold."""
    adapters = set(getattr(model, "peft_config", None) or ())
    if not adapters:
        return set()
    getters = (getattr(model, f"get_{end}_embeddings", lambda: None) for end in ("input", "output"))
    embeddings = {id(p) for get in getters if (layer := get()) for p in layer.parameters()}
    return {
        name
        for name, p in model.named_parameters()
        if not p.requires_grad
        and p.ndim > 1
        and id(p) not in embeddings
        and adapters.isdisjoint(name.split("."))
    }


def weights_to_save(model: nn.Module, state: dict[str, Any] | None = None) -> dict[str, Any]:
    """On the host, but for a PEFT model's frozen base, which it does not save."""
    state = copy.copy(model.state_dict() if state is None else state)
    frozen = _frozen_base(model)
    state.update(on_host({name: t for name, t in state.items() if name not in frozen}))
    return state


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


def _skipped_if_sharded(method: Method) -> Method:
    def wrapper(self: nn.Module) -> None:
        if not any(is_sharded(parameter) for parameter in self.parameters()):
            method(self)

    return wrapper


_ADAPTERS = {
    "save_pretrained": _with_weights_on_host,  # It also finds ties by pointer.
    "flatten_parameters": _skipped_if_sharded,  # cuDNN's wish for one buffer of all weights.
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


def run_compiled_graph(run: Method, inputs: list[Any], mutated: set[int]) -> Any:
    """Inductor's kernels get their inputs gathered, and write to copies that are written back."""
    lazy = {i: x for i, x in enumerate(inputs) if isinstance(x, torch.Tensor) and is_lazy(x)}
    if not lazy:
        return run(inputs)
    copies = {i: full_tensor(x) for i, x in lazy.items() if i in mutated and is_sharded(x)}
    for index, whole in copies.items():
        if whole.stride() != lazy[index].stride():
            raise RuntimeError(
                "lazyshard: compiled code cannot write to a strided part of a sharded tensor. "
                "Make that write outside torch.compile."
            )
        inputs[index] = whole
    with gathered(*(x for index, x in lazy.items() if index not in copies)):
        outputs = run(inputs)
    for index, whole in copies.items():
        lazy[index].data.copy_(whole)
    return outputs
