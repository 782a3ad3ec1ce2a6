"""`lazyshard.hf.Trainer`. tests/integrations/test_hooks.py pins the private methods."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from lazyshard._trainers import sharding, state
from lazyshard.hf._accelerator import (
    OPTIMIZER_SHARDS,
    Accelerator,
    check_no_rivals,
    check_sees_all_ranks,
)


class Trainer(transformers.Trainer):
    """A `transformers.Trainer` that shards the model instead of wrapping it in DDP.

    For a subclass of the stock one, derive from both: `class Mine(Trainer, Seq2SeqTrainer)`.

    Args:
        shard_options: Keywords for `lazyshard.shard`. A model that is sharded already stays as it
            is. The other arguments are those of the stock class.
    """

    def __init__(
        self, *args: Any, shard_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._shard_options = sharding.checked_options(shard_options)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        names = "fsdp", "deepspeed", "parallelism_config"
        check_no_rivals({name: getattr(self.args, name) for name in names})
        if self.args.n_gpu > 1:
            raise ValueError(
                f"lazyshard: this process sees {self.args.n_gpu} GPUs, so Trainer would use "
                "DataParallel. Start one rank for each with torchrun, or set CUDA_VISIBLE_DEVICES."
            )
        super().create_accelerator_and_postprocess()
        check_sees_all_ranks(self.accelerator, "use_cpu=True")
        self.accelerator.__class__ = Accelerator  # The stock method has no way to name another.
        self.accelerator._shard_options = self._shard_options

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        sharding.ensure_sharded(model, device, self._shard_options)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        assert self.optimizer is not None and self.lr_scheduler is not None
        state.save_optimizer(Path(output_dir, OPTIMIZER_SHARDS), self.optimizer)
        if self.args.should_save:
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        assert self.optimizer is not None and self.lr_scheduler is not None
        paths = (Path(checkpoint, name) for name in (OPTIMIZER_SHARDS, OPTIMIZER_NAME))
        if path := next(filter(Path.exists, paths), None):  # There is none under save_only_model.
            state.load_optimizer(path, self.optimizer)
            schedule = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            self.lr_scheduler.load_state_dict(schedule)
