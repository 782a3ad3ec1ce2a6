"""What is in an optimizer."""

import torch


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """In the order in which its state dict numbers them."""
    return [p for group in optimizer.param_groups for p in group["params"]]
