"""A model and a batch to race on. Weights are random: only time and memory count."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from lazyshard.check import _devices
from lazyshard.check._gpt import GPT, loss_of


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

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return self.build().train(self.train)

    def loss_function(self, seed: int) -> Callable[[nn.Module], Tensor]:
        generator = torch.Generator().manual_seed(seed)
        if len(self.shape) == 2:
            ids = torch.randint(
                self.classes, (self.shape[0], self.shape[1] + 1), generator=generator
            )
            inputs, targets = ids[:, :-1], ids[:, 1:]
        else:
            inputs = torch.randn(self.shape, generator=generator)
            targets = torch.randint(self.classes, self.shape[:1], generator=generator)
        inputs, targets = inputs.to(_devices.current()), targets.to(_devices.current())

        def loss(model: nn.Module) -> Tensor:
            output = model(inputs)
            logits = getattr(output, "logits", output)
            return loss_of(logits, targets) if logits.ndim == 3 else loss_of(logits[None], targets)

        return loss


def small_gpt(
    layers: int, width: int, vocab: int, batch: int, context: int, **timing: int
) -> Workload:
    workload = Workload(
        partial(GPT, layers, width, vocab, context), "Block", (batch, context), vocab
    )
    return dataclasses.replace(workload, **timing)  # type: ignore[arg-type]
