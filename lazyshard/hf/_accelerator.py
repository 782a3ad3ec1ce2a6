"""`lazyshard.hf.Accelerator`."""

import contextlib
import inspect
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import accelerate
import safetensors.torch
import torch
import torch.distributed as dist
from accelerate import utils
from torch import nn

from lazyshard import _checkpoint
from lazyshard._core.tensor import is_sharded
from lazyshard._module import host_copies
from lazyshard._trainers import sharding
from lazyshard._trainers.state import load_optimizer, save_optimizer

OPTIMIZER_SHARDS = "optimizer_shards"

_RIVAL_ARGUMENTS = (
    "deepspeed_plugin",
    "deepspeed_plugins",
    "fsdp_plugin",
    "megatron_lm_plugin",
    "parallelism_config",
    "torch_tp_plugin",
)
_RIVAL_VARIABLES = [
    f"ACCELERATE_USE_{name}" for name in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "PARALLELISM_CONFIG")
]


def check_no_rivals(arguments: Mapping[str, Any]) -> None:
    """Refuses each of `arguments` that is set, and the variables of `accelerate launch`."""
    rivals = [name for name, value in arguments.items() if value]
    rivals += [name for name in _RIVAL_VARIABLES if os.environ.get(name, "").lower() == "true"]
    if rivals:
        raise ValueError(
            f"lazyshard: {rivals[0]} is set, but lazyshard shards the model itself and takes the "
            "place of FSDP, DeepSpeed and the like. Remove that setting, or use the stock class."
        )


def check_sees_all_ranks(accelerator: accelerate.Accelerator, cpu_option: str) -> None:
    """Otherwise every rank would take the same batches and write the same files."""
    size = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))
    if accelerator.num_processes != size:
        raise ValueError(
            f"lazyshard: the job has {size} ranks, but accelerate sees "
            f"{accelerator.num_processes}. Start it with torchrun or accelerate launch, and for "
            f"CPU ranks pass {cpu_option}."
        )


def _numbered(stem: str, index: int) -> str:
    return f"{stem}_{index}" if index else stem


def _load_weights(folder: Path, index: int, model: nn.Module, strict: bool) -> None:
    """accelerate's own loader finds ties by pointer, and reads the whole file onto the device."""
    path = folder / f"{_numbered(utils.SAFE_MODEL_NAME, index)}.safetensors"
    if not path.exists():
        path = folder / f"{_numbered(utils.MODEL_NAME, index)}.bin"
    if strict:
        _checkpoint.load(path, model)
    elif path.suffix == ".bin":
        model.load_state_dict(torch.load(path, "cpu", weights_only=True, mmap=True), strict=False)
    else:
        model.load_state_dict(safetensors.torch.load_file(path), strict=False)


class Accelerator(accelerate.Accelerator):
    """An `accelerate.Accelerator` whose `prepare` shards models instead of wrapping them in DDP.

    Gradients stay sharded under `accumulate` and `no_sync`: every backward averages them.

    Args:
        shard_options: Keywords for `lazyshard.shard`. A model that is sharded already stays as it
            is. The other arguments are those of the stock class.
    """

    _is_saving = False

    def __init__(
        self, *args: Any, shard_options: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        self._shard_options = sharding.checked_options(shard_options)
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        check_no_rivals({name: given.get(name) for name in _RIVAL_ARGUMENTS})
        super().__init__(*args, **kwargs)
        check_sees_all_ranks(self, "cpu=True")

    @property
    def _writes_files(self) -> bool:
        on_each_node = self.project_configuration.save_on_each_node
        return bool(self.is_local_main_process if on_each_node else self.is_main_process)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Shards `model` in place, onto this rank's device. Every rank must call it."""
        moves = self.device_placement if device_placement is None else device_placement
        sharding.ensure_sharded(model, self.device if moves else None, self._shard_options)
        # Evaluation mode leaves out DDP, and keeps autocast and compilation.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(
        self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None
    ) -> Any:
        """As the stock method, but sharded state stays where it is: a move would gather it."""
        states = [state for state in optimizer.state.values() if isinstance(state, dict)]
        if any(is_sharded(value) for state in states for value in state.values()):
            device_placement = False
        return super().prepare_optimizer(optimizer, device_placement)

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
        """The state dict, with whole host copies of what is sharded. Any rank may call it alone."""
        state: dict[str, Any] = super().get_state_dict(model, unwrap)
        if self._is_saving:  # Its writers read each tensor as they come to it.
            # On every rank, accelerate would make the entries of an OrderedDict contiguous.
            return state if self._writes_files else dict(state)
        whole: dict[str, Any] = host_copies.on_host(state)
        return whole

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        """As the stock method. Only the rank that writes the files reads the weights."""
        if self._writes_files:
            with self._state_io():
                super().save_model(*args, **kwargs)

    @contextlib.contextmanager
    def _state_io(self) -> Iterator[None]:
        """Hides the optimizers from the stock methods, which would hold their state whole."""
        optimizers: list[torch.optim.Optimizer] = self._optimizers
        self._optimizers: list[torch.optim.Optimizer] = []
        self._is_saving = True
        try:
            yield
        finally:
            self._optimizers, self._is_saving = optimizers, False

    def save_state(self, *args: Any, **kwargs: Any) -> Path:
        """As the stock method, but each rank writes its own shards of the optimizers' state."""
        with self._state_io():
            folder = Path(super().save_state(*args, **kwargs))
        for index, optimizer in enumerate(self._optimizers):
            save_optimizer(folder / _numbered(OPTIMIZER_SHARDS, index), optimizer)
        return folder

    def load_state(self, *args: Any, strict: bool = True, **kwargs: Any) -> None:
        """Loads what this class or the stock one has saved, at any world size."""
        optimizers = self._optimizers

        def load(models: list[nn.Module], input_dir: str) -> None:
            folder = Path(input_dir)
            for index, model in enumerate(models):
                _load_weights(folder, index, model, strict)
            models.clear()
            for index, optimizer in enumerate(optimizers):
                shards = folder / _numbered(OPTIMIZER_SHARDS, index)
                whole = folder / f"{_numbered(utils.OPTIMIZER_NAME, index)}.bin"
                load_optimizer(shards if shards.exists() else whole, optimizer)

        # As the last hook, it gets the models that the user's hooks have left.
        with self._state_io(), self.register_load_state_pre_hook(load):
            super().load_state(*args, **kwargs)
