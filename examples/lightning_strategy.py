"""Fits a small network to a sum, with Lightning.

torchrun --nproc-per-node 2 examples/lightning_strategy.py --output lightning-run
"""

import argparse
import os

import lightning
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lazyshard.lightning import Strategy


class Regression(lightning.LightningModule):
    def configure_model(self) -> None:
        if not hasattr(self, "net"):  # Lightning calls this for each of fit, validate and test.
            self.net = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--output", default="lightning-run", help="gets checkpoints/")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--resume", help="a checkpoint file to go on from")
    args = parser.parse_args()

    torch.manual_seed(0)
    inputs = torch.randn(256, 8)
    loader = DataLoader(TensorDataset(inputs, inputs.sum(1, keepdim=True)), batch_size=8)
    trainer = lightning.Trainer(
        strategy=Strategy(),  # In place of "ddp".
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),
        max_epochs=args.epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        default_root_dir=args.output,
        logger=False,
    )
    model = Regression()
    trainer.fit(model, loader, loader, ckpt_path=args.resume)
    loss = trainer.validate(model, loader, verbose=False)[0]["loss"]
    if trainer.is_global_zero:
        print(f"loss: {loss:.3f}")


if __name__ == "__main__":
    main()
    if dist.is_initialized():
        dist.destroy_process_group()
