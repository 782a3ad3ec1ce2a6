"""The models and batches that are raced. Weights are random: only time and memory count."""

import dataclasses
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.gpt import GPT, loss_of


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


def from_transformers(model: str, config: str, **settings: object) -> nn.Module:
    import transformers

    built: nn.Module = getattr(transformers, model)(getattr(transformers, config)(**settings))
    return built


class Experts(nn.Module):
    """Sends each token to one expert. The bias starves some, so the ranks use different sets."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.norm, self.router = nn.LayerNorm(width), nn.Linear(width, count)
        self.router.bias.data = -0.25 * torch.arange(count)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(count)
        )

    def forward(self, x: Tensor) -> Tensor:
        h, out = self.norm(x), x.clone()
        weight, route = self.router(h).softmax(-1).max(-1)
        for index in route.unique().tolist():
            chosen = route == index
            out[chosen] += weight[chosen, None] * self.experts[index](h[chosen])
        return out


def mixture() -> nn.Module:
    model = GPT(0, 384, 2048, 128)
    model.blocks.extend(Experts(384, 8) for _ in range(6))
    return model


SYNTHETIC = {
    "small-ops": small_gpt(24, 128, 512, batch=1, context=64, warmup=3, rounds=8, steps=3),
    "comm-heavy": small_gpt(7, 768, 2048, batch=1, context=64, warmup=2, rounds=5),
    "compute-heavy": small_gpt(6, 512, 512, batch=4, context=256, rounds=4),
    "decode": small_gpt(7, 768, 2048, batch=1, context=1, warmup=2, rounds=8, steps=4, train=False),
}
REAL = {
    "gpt2": Workload(
        partial(from_transformers, "GPT2LMHeadModel", "GPT2Config", use_cache=False),
        "GPT2Block",
        (1, 128),
        50257,
    ),
    "vit": Workload(
        partial(from_transformers, "ViTForImageClassification", "ViTConfig", num_labels=1000),
        "ViTLayer",
        (1, 3, 224, 224),
        1000,
    ),
    "resnet": Workload(
        partial(from_transformers, "ResNetForImageClassification", "ResNetConfig", num_labels=1000),
        "ResNetBottleNeckLayer",
        (4, 3, 224, 224),
        1000,
    ),
    "experts": Workload(mixture, "Experts", (1, 128), 2048),
}
WORKLOADS = SYNTHETIC | REAL
