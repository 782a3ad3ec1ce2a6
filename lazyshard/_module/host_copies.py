"""Whole host copies of sharded tensors, for code that saves through raw pointers."""

import copy
from typing import Any

import torch
from torch import nn

from lazyshard import _compat
from lazyshard._core import nested, wrappers
from lazyshard._core.tensor import full_tensor, is_sharded


def replace_sharded(tree: Any, replace: nested.Convert) -> Any:
    """Tied tensors stay tied."""
    copies: dict[Any, torch.Tensor] = {}

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        if wrappers.is_wrapper(tensor) and wrappers.holds_shards(tensor):
            # A DTensor stays on its device, where its own gather will run.
            return tensor if _compat.is_dtensor(tensor) else wrappers.rebuilt(tensor, convert)
        if not is_sharded(tensor):
            return tensor
        if (key := _compat.view_id(tensor)) not in copies:
            copies[key] = replace(tensor)
        return copies[key]

    return nested.map_tensors(tree, convert)


def blank_like(tensor: torch.Tensor) -> torch.Tensor:
    """It has an address and is laid out as `read(tensor)`. Untouched pages take no memory."""
    with _compat.Unobserved():
        form = torch.empty_strided(tensor.shape, tensor.stride(), device="meta")
        storage = torch.UntypedStorage(tensor.numel() * tensor.element_size(), device="cpu")
        blank = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return blank.set_(storage, 0, tensor.shape, torch.empty_like(form).stride())


def read(tensor: torch.Tensor) -> torch.Tensor:
    """A dense host copy, which leaves the gather cache alone."""
    with _compat.Unobserved():
        whole, blank = full_tensor(tensor), blank_like(tensor)
        has_flags = whole.is_conj() or whole.is_neg() or whole.storage_offset()
        is_alike = whole.is_cpu and whole.stride() == blank.stride() and not has_flags
        return whole if is_alike else blank.copy_(whole)


def on_host(tree: Any) -> Any:
    """With whole host copies for sharded tensors, gathered one by one."""
    return replace_sharded(tree, read)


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
