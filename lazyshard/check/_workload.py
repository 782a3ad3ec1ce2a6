"""A model and a batch to race on. Weights are random: only time and memory count."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from lazyshard.check import _devices
from lazyshard.check._gpt import GPT, loss_of

LEARNING_RATE = 1e-4
_TOKEN_BATCHES = 64  # So that the rows and experts in use change from step to step.


def adamw(parameters: Iterable[Tensor] | Iterable[dict[str, Any]]) -> torch.optim.Optimizer:
    """Fused, which is the fastest."""
    return torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)


def _one_adamw(model: nn.Module) -> list[torch.optim.Optimizer]:
    return [adamw(model.parameters())]


@dataclasses.dataclass(frozen=True)
class Workload:
    build: Callable[[], nn.Module]
    block: str  # The class that FSDP wraps.
    shape: tuple[int, ...]  # Of one rank's batch.
    classes: int
    warmup: int = 1
    rounds: int = 3
    steps: int = 1  # In each round.
    train: bool = True
    tokens: int | None = None  # How many there are to choose from, if not `classes`.
    optimizers: Callable[[nn.Module], list[torch.optim.Optimizer]] = _one_adamw
    is_compiled: bool = False
    autocast: bool = False  # To bfloat16.

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build().train(self.train)

    def _batches(self, seed: int) -> list[tuple[Tensor, Tensor]]:
        generator, device = torch.Generator().manual_seed(seed), _devices.current()
        if len(self.shape) > 2:
            images = torch.randn(self.shape, generator=generator)
            labels = torch.randint(self.classes, self.shape[:1], generator=generator)
            return [(images.to(device), labels.to(device))]
        shape = _TOKEN_BATCHES, self.shape[0], self.shape[1] + 1
        ids = torch.randint(self.tokens or self.classes, shape, generator=generator).to(device)
        return list(zip(ids[..., :-1], ids[..., 1:] % self.classes))

    def loss_function(self, seed: int) -> Callable[[Callable[..., Any]], Tensor]:
        batches = itertools.cycle(self._batches(seed))

        def loss(model: Callable[..., Any]) -> Tensor:
            inputs, targets = next(batches)
            with torch.autocast(inputs.device.type, torch.bfloat16, self.autocast):
                output = model(inputs)
                logits = getattr(output, "logits", output)
                return loss_of(logits if logits.ndim == 3 else logits[None], targets)

        return loss


def small_gpt(
    layers: int, width: int, vocab: int, batch: int, context: int, **settings: Any
) -> Workload:
    workload = Workload(
        partial(GPT, layers, width, vocab, context), "Block", (batch, context), vocab
    )
    return dataclasses.replace(workload, **settings)
