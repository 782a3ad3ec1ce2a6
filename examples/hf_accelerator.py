"""Fits a small network to a sum, with Hugging Face's Accelerator.

torchrun --nproc-per-node 2 examples/hf_accelerator.py --output accelerator-run
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lazyshard.hf import Accelerator  # In place of accelerate.Accelerator.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", type=Path, default=Path("accelerator-run"))
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args()

    accelerator = Accelerator(
        cpu=not torch.accelerator.is_available(), gradient_accumulation_steps=2
    )
    torch.manual_seed(0)
    inputs = torch.randn(256, 8)
    targets = inputs.sum(1, keepdim=True)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = DataLoader(TensorDataset(inputs, targets), batch_size=8, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    for _ in range(args.epochs):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(nn.functional.mse_loss(model(x), y))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()

    accelerator.save_state(args.output / "state")  # For load_state.
    accelerator.save_model(model, args.output / "model")
    if accelerator.is_main_process:  # One rank may run the model alone.
        print(f"loss: {nn.functional.mse_loss(model(inputs).cpu(), targets):.3f}")


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
