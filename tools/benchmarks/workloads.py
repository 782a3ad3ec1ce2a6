"""The models and batches that are raced, and the least memory that each could take."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lazyshard.check import _devices
from lazyshard.check._gpt import GPT
from lazyshard.check._memory import MB
from lazyshard.check._workload import Workload, adamw, small_gpt


def from_transformers(model: str, config: str, **settings: object) -> nn.Module:
    import transformers

    built: nn.Module = getattr(transformers, model)(getattr(transformers, config)(**settings))
    return built


def multilingual_tagger() -> nn.Module:
    """Pretrained. Its 250,037 tokens are four fifths of it."""
    from transformers import AutoConfig, AutoModel, AutoModelForTokenClassification

    name = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
    config = AutoConfig.from_pretrained(name, num_labels=9)
    model: nn.Module = AutoModelForTokenClassification.from_config(config)  # type: ignore[no-untyped-call]
    if torch.get_default_device().type != "meta":  # A copy, since mapped files are not counted.
        encoder = AutoModel.from_pretrained(name, add_pooling_layer=False)
        model.get_submodule("bert").load_state_dict(encoder.state_dict())
    return model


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


class StackedExperts(nn.Module):
    """Sends a whole batch to two experts, whose weights are slices of two tensors."""

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.norm, self.router = nn.LayerNorm(width), nn.Linear(width, count)
        self.up = nn.Parameter(torch.randn(count, 4 * width, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(count, width, 4 * width) / (4 * width) ** 0.5)

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x)
        scores, chosen = self.router(h).flatten(0, -2).mean(0).softmax(0).topk(2)
        for score, index in zip(scores, chosen.tolist()):
            x = x + score * F.linear(F.gelu(F.linear(h, self.up[index])), self.down[index])
        return x


def stacked_mixture() -> nn.Module:
    model = GPT(0, 256, 512, 1)
    model.blocks.extend(StackedExperts(256, 32) for _ in range(4))
    return model


def with_table(rows: int) -> nn.Module:
    model = GPT(4, 256, 512, 128)
    model.tokens = nn.Embedding(rows, 256)
    return model


def muon_and_adamw(model: nn.Module) -> list[torch.optim.Optimizer]:
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        (matrices if "blocks." in name and parameter.dim() == 2 else others).append(parameter)
    return [adamw(others), torch.optim.Muon(matrices, lr=1e-3)]


TABLE_ROWS = 2**18
DECODING: dict[str, Any] = {"warmup": 2, "rounds": 8, "steps": 4, "train": False}
SYNTHETIC = {
    "small-ops": small_gpt(24, 128, 512, batch=1, context=64, warmup=3, rounds=8, steps=3),
    "comm-heavy": small_gpt(7, 768, 2048, batch=1, context=64, warmup=2, rounds=5),
    "compute-heavy": small_gpt(6, 512, 512, batch=4, context=256, rounds=4),
    "decode": small_gpt(7, 768, 2048, batch=1, context=1, **DECODING),
    "big-table": Workload(
        partial(with_table, TABLE_ROWS), "Block", (2, 128), 512, 2, rounds=5, tokens=TABLE_ROWS
    ),
    "experts-decode": Workload(stacked_mixture, "StackedExperts", (1, 1), 512, **DECODING),
    "muon": small_gpt(6, 256, 512, batch=1, context=64, rounds=4, optimizers=muon_and_adamw),
    "compiled": small_gpt(7, 768, 2048, batch=1, context=64, warmup=2, rounds=5, is_compiled=True),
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
    "multilingual": Workload(multilingual_tagger, "BertLayer", (2, 128), 9, tokens=250_002),
    "experts": Workload(mixture, "Experts", (1, 128), 2048),
}
FOR_GPUS = {
    "large": small_gpt(16, 1536, 8192, 8, 1024, warmup=3, rounds=4, steps=2, autocast=True),
}
WORKLOADS = SYNTHETIC | REAL | FOR_GPUS


def floor_mb(workload: Workload, world: int) -> float:
    """Sharded weights, gradients and moments, and what autograd saves for backward."""
    model, saved = workload.model().to(_devices.current()), {}

    def note(tensor: torch.Tensor) -> None:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with (
        torch.set_grad_enabled(workload.train),
        torch.autograd.graph.saved_tensors_hooks(note, lambda _: torch.empty(0)),
    ):
        workload.loss_function(0)(model)
    for parameter in model.parameters():
        saved.pop(parameter.untyped_storage().data_ptr(), None)
    state = sum(p.nbytes for p in model.parameters())
    for optimizer in workload.optimizers(model) if workload.train else ():
        copies = 2 if isinstance(optimizer, torch.optim.Muon) else 3
        state += copies * sum(p.nbytes for p in optimizer.param_groups[0]["params"])
    return (state / world + sum(storage.nbytes() for storage in saved.values())) / MB
