"""How every trainer shards its model. It imports none of them."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from lazyshard._api.model import shard
from lazyshard._core.wrappers import holds_shards
from lazyshard._module import other_wrappers, registry


def checked_options(
    options: Mapping[str, Any] | None,
    fixed: str = "device",
    why: str = "the trainer chooses the device",
) -> dict[str, Any]:
    """Finds a misspelt option now, not once the data has been loaded."""
    if not isinstance(options, Mapping | None):
        raise TypeError(f"lazyshard: shard_options must be a dict or None, not {options!r}.")
    known = [name for name in inspect.signature(shard).parameters if name not in ("module", fixed)]
    for name in options or ():
        if name == fixed:
            raise TypeError(f"lazyshard: {why}. Leave the option {fixed} out.")
        if name not in known:
            raise TypeError(f"lazyshard: shard has no option {name!r}. It has {', '.join(known)}.")
    return dict(options or {})


def _check_kept(model: nn.Module, device: torch.device | None) -> None:
    """For a model that the user has sharded."""
    other_wrappers.check_not_wrapped(model)
    owners = {id(p): sharding for root, sharding in registry.live() for p in root.parameters()}
    for name, parameter in model.named_parameters():
        sharding = owners.get(id(parameter))
        if sharding is None and parameter.requires_grad:
            raise ValueError(
                f"lazyshard: part of the model is sharded, but '{name}' is outside that part, so "
                "its gradient would not be averaged. Shard the whole model, or leave that to the "
                "trainer."
            )
        if sharding is not None and device is not None and holds_shards(parameter):
            home = sharding.policy.device or parameter.device
            if home.type != device.type:
                raise ValueError(
                    f"lazyshard: '{name}' is sharded on {home.type}, and the trainer runs on "
                    f"{device.type}. Pass device= to shard, or leave sharding to the trainer."
                )


def _move_the_rest(module: nn.Module, device: torch.device, ignored: set[int]) -> None:
    """What `shard` has not moved: the state of metrics, and all that is outside a sharded part."""
    if not any(
        holds_shards(t) or id(t) in ignored for t in (*module.parameters(), *module.buffers())
    ):
        module.to(device)
        return
    for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
        if not holds_shards(tensor) and id(tensor) not in ignored and tensor.device != device:
            tensor.data = tensor.data.to(device)
    for child in module.children():
        _move_the_rest(child, device, ignored)


def ensure_sharded(model: nn.Module, device: torch.device | None, options: dict[str, Any]) -> None:
    """Collective. Takes the place of a trainer's `model.to(device)` and its DDP wrapper."""
    if device is not None and device.type == "cpu":
        device = torch.device("cpu")  # accelerate says cpu:0, which no tensor is on.
    if registry.sharding_of(model) is not None:
        _check_kept(model, device)
        # Now, so that the first forward has rank 0's new adapters, as under DDP.
        registry.adopt_new_parameters()
    elif next(model.parameters(), None) is not None:
        shard(model, device=device, **options)
    if device is not None:
        ignored = {i for _, sharding in registry.live() for i in sharding.ignored_ids()}
        _move_the_rest(model, device, ignored)
