"""What is in an optimizer."""

import torch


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
    """Its parameters, the tensors of their state, and which parameter each of those belongs to."""
    parameters = parameters_of(optimizer)
    states, owners = [], []
    for index, parameter in enumerate(parameters):
        state = optimizer.state.get(parameter)
        for value in state.values() if isinstance(state, dict) else ():
            if isinstance(value, torch.Tensor):
                states.append(value)
                owners.append(index)
    return parameters, states, owners
