"""What is in an optimizer."""

import torch

from lazyshard._core import wrappers


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """In the order in which its state dict numbers them."""
    return [p for group in optimizer.param_groups for p in group["params"]]


def settings_of(optimizer: torch.optim.Optimizer) -> tuple[list[float], list[torch.Tensor]]:
    """The numbers and plain tensors that a step takes from this rank alone."""
    values = [
        v
        for group in optimizer.param_groups
        for k, v in group.items()
        if k not in ("params", "param_names")
    ]
    values.append(getattr(optimizer, "grad_scale", None))
    flat = [
        item for value in values for item in (value if isinstance(value, tuple | list) else [value])
    ]
    numbers = [float(item) for item in flat if isinstance(item, int | float)]
    return numbers, [item for item in flat if isinstance(item, torch.Tensor)]


def states_of(
    optimizer: torch.optim.Optimizer,
) -> tuple[list[torch.Tensor], list[torch.Tensor], list[int]]:
    """Its parameters, the tensors of their state, and which parameter each of those belongs to.

    They are as the native library knows them: without wrappers.
    """
    parameters = parameters_of(optimizer)
    states: list[torch.Tensor] = []
    owners: list[int] = []
    for index, state in enumerate(map(optimizer.state.get, parameters)):
        if isinstance(state, dict):
            for value in state.values():
                if isinstance(value, torch.Tensor):
                    states.append(value)
                    owners.append(index)
    if not wrappers.has_any(parameters + states):
        return parameters, states, owners
    parts = [(part, owner) for s, owner in zip(states, owners) for part in wrappers.inner([s])]
    carriers = list(map(wrappers.carrier_of, parameters))
    return carriers, [part for part, _ in parts], [owner for _, owner in parts]
