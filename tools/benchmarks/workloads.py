"""The models and batches that are raced, and the least memory that each could take."""

from functools import partial

import torch
from torch import Tensor, nn

from lazyshard.check._gpt import GPT
from lazyshard.check._memory import MB
from lazyshard.check._workload import Workload, small_gpt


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


def floor_mb(workload: Workload, world: int) -> float:
    """Sharded weights, gradients and Adam moments, and what autograd saves for backward."""
    model, saved = workload.model(), {}

    def note(tensor: torch.Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with (
        torch.set_grad_enabled(workload.train),
        torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)),
    ):
        workload.loss_function(0)(model)
    for parameter in model.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    state = (4 if workload.train else 1) * sum(p.nbytes for p in model.parameters()) / world
    return (state + sum(storage.nbytes() for storage in saved.values())) / MB
