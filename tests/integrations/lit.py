"""The model and the trainer of test_lightning.py, which only the ranks import."""

import lightning
import torch
from torch import nn

from integrations.common import all_sharded


class Model(lightning.LightningModule):
    def __init__(self, late=False, prepare=lambda module: None, seed=0):
        super().__init__()
        self.prepare, self.seed, self.gradients_sharded, self.dtypes = prepare, seed, set(), set()
        if not late:
            self.configure_model()

    def configure_model(self):
        if not hasattr(self, "net"):
            torch.manual_seed(self.seed)
            self.net = nn.Sequential(nn.Linear(4, 9), nn.Tanh(), nn.Linear(9, 1))
            self.prepare(self)

    def training_step(self, batch):
        output = self.net(batch)
        self.dtypes.add(output.dtype)
        return (output.float().squeeze(1) - batch.sum(1)).square().mean()

    def on_after_backward(self):
        self.gradients_sharded.add(all_sharded(p.grad for p in self.parameters()))

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=1e-2)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


def loader():
    rows = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.DataLoader(rows, batch_size=2)


def trainer(strategy, epochs=2, callbacks=(), **options):
    return lightning.Trainer(
        strategy=strategy,
        max_epochs=epochs,
        accumulate_grad_batches=2,
        gradient_clip_val=0.1,
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **dict(accelerator="cpu", devices=2) | options,
    )


def fit(model, strategy, resume=None, **options):
    fitted = trainer(strategy, **options)
    fitted.fit(model, loader(), loader(), ckpt_path=resume)
    return fitted
