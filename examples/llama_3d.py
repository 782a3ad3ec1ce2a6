"""Trains a small Llama with pipeline, data and tensor parallelism, on a 2 x 2 x 2 mesh.

torchrun --nproc-per-node 8 examples/llama_3d.py

The stages and the plan are torch's own. lazyshard adds one line, for the data-parallel dimension.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import lazyshard

VOCAB, WIDTH, HEAD_SIZE, LAYERS = 64, 64, 16, 4
BATCH, LENGTH, MICRO_BATCHES = 8, 16, 2
LEARNING_RATE = 3e-3


def rotated(x: Tensor) -> Tensor:
    """Rotary positions, for a batch of shape (sequences, heads, length, HEAD_SIZE)."""
    rates = 10000 ** -torch.arange(0, 1, 2 / HEAD_SIZE, device=x.device)
    angles = torch.arange(x.size(2), device=x.device)[:, None] * rates
    (a, b), cos, sin = x.chunk(2, -1), angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.gate, self.up = (nn.Linear(WIDTH, 3 * WIDTH, bias=False) for _ in range(2))
        self.down = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (
            layer(h).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2)
            for layer in (self.q, self.k, self.v)
        )
        h = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x = x + self.o(h.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def llama() -> nn.Sequential:
    torch.manual_seed(0)
    embedding, blocks = nn.Embedding(VOCAB, WIDTH), [Block() for _ in range(LAYERS)]
    return nn.Sequential(embedding, *blocks, nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VOCAB, bias=False))


def batch(step: int) -> tuple[Tensor, Tensor]:
    """Tokens that count upwards from random starts, and the token after each."""
    starts = torch.randint(VOCAB, (BATCH, 1), generator=torch.Generator().manual_seed(step))
    tokens = (starts + torch.arange(LENGTH + 1)) % VOCAB
    return tokens[:, :-1], tokens[:, 1:]


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def parallelize(layer: nn.Module, mesh: DeviceMesh) -> None:
    """Between layers, each rank has a part of every sequence."""
    plan: ParallelStyle | dict[str, ParallelStyle]
    if isinstance(layer, Block):
        plan = {"*_norm": SequenceParallel(use_local_output=True)}
        plan |= dict.fromkeys(
            ["q", "k", "v", "gate", "up"], ColwiseParallel(input_layouts=Shard(1))
        )
        plan |= dict.fromkeys(["o", "down"], RowwiseParallel(output_layouts=Shard(1)))
    elif isinstance(layer, nn.Embedding):
        plan = RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1))
    elif isinstance(layer, nn.Linear):
        plan = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    else:
        plan = SequenceParallel(use_local_output=True)
    parallelize_module(layer, mesh, plan)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=20)
    steps = parser.parse_args().steps
    if os.environ.get("WORLD_SIZE") != "8":
        parser.error("run it on 8 ranks: torchrun --nproc-per-node 8")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    device = torch.device("cpu")
    if accelerator and torch.accelerator.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device(accelerator.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(device))
    mesh = init_device_mesh(device.type, (2, 2, 2), mesh_dim_names=("pp", "dp", "tp"))
    index, replica = mesh["pp"].get_local_rank(), mesh["dp"].get_local_rank()

    middle = 1 + LAYERS // 2
    model = (llama()[middle:] if index else llama()[:middle]).to(device)
    for layer in model:
        parallelize(layer, mesh["tp"])
    lazyshard.shard(model, group=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    stage = PipelineStage(model, index, 2, device, group=mesh.get_group("pp"))
    schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=loss_of)

    for step in range(1, steps + 1):
        inputs, targets = (part.chunk(2)[replica].to(device) for part in batch(step))
        if stage.is_first:
            schedule.step(inputs)
        else:
            losses: list[Tensor] = []
            schedule.step(target=targets, losses=losses)
            loss = torch.stack(losses).detach().mean() / 2
            dist.all_reduce(loss, group=mesh.get_group("dp"))
            if dist.get_rank() == 7:
                print(f"step {step}: loss {loss:.5f}")
        optimizer.step()
        optimizer.zero_grad()


if __name__ == "__main__":
    main()
    dist.destroy_process_group()
