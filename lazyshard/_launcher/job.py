"""What the launcher was asked for, and everything that it changes in a process for that."""

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

from lazyshard._ddp import parking, sharding
from lazyshard._ddp.wrapper import DistributedDataParallel
from lazyshard._launcher import files, models
from lazyshard._launcher.report import Report
from lazyshard._patches.patch import Function, Patch

_ACCELERATOR = "accelerate.accelerator"
_LIGHTNING = [
    f"{package}.strategies.launchers.subprocess_script"
    for package in (
        "lightning.fabric",
        "lightning.pytorch",
        "lightning_fabric",
        "pytorch_lightning",
    )
]


@dataclasses.dataclass
class Job:
    options: dict[str, Any]
    shard_size: int | None
    shards_on_load: bool
    flags: list[str]  # The same, as they were typed.
    report: Path

    def patches(self) -> list[Patch]:
        wrapper = lambda stock: DistributedDataParallel
        patches = [
            Patch("torch.nn.parallel", "DistributedDataParallel", wrapper),
            Patch("torch.nn.parallel.distributed", "DistributedDataParallel", wrapper),
            # Models that get no wrapper, or not yet.
            Patch("torch.nn", "Module.to", models.parking_large),
            Patch("torch.nn", "Module.cuda", models.by_way_of_to),
            Patch("torch.nn", "Module.cpu", models.unparking),
            Patch(
                _ACCELERATOR,
                "Accelerator.prepare_model",
                models.sharding_the_unwrapped,
                ("self", "model", "device_placement", "evaluation_mode"),
            ),
            # Checkpoints.
            Patch(
                "torch.optim",
                "Optimizer._process_value_according_to_param_policy",
                files.sharding_loaded_state,
                ("param", "value"),
            ),
            Patch(_ACCELERATOR, "Accelerator.load_state", files.defaulting_to_host),
            Patch(
                "transformers.trainer",
                "Trainer._load_optimizer_and_scheduler",
                files.loading_on_host,
            ),
            # Ranks that the program starts itself.
            Patch("multiprocessing.spawn", "get_preparation_data", self._sending_itself),
            *(Patch(name, "_basic_subprocess_cmd", self._launching) for name in _LIGHTNING),
            *(Patch(name, "_hydra_subprocess_cmd", self._launching_hydra) for name in _LIGHTNING),
        ]
        if self.shards_on_load:
            patches += [
                Patch(
                    "transformers.modeling_utils",
                    "PreTrainedModel.from_pretrained",
                    models.sharding_on_load,
                ),
                Patch("torch.distributed", "init_process_group", models.unless_started),
            ]
        return patches

    def install(self) -> None:
        for patch in self.patches():
            patch.install()
        report = Report(self.report)
        sharding.default_options = self._options_for
        sharding.listeners.append(report.note_model)
        register_optimizer_step_post_hook(report.note_step)
        register_optimizer_step_post_hook(parking.finish_moves)

    def _options_for(self, group: Any) -> dict[str, Any]:
        if self.shard_size is None:
            return self.options | {"group": group}
        size = dist.get_world_size()
        if size % self.shard_size or (group is not None and group.size() != size):
            raise ValueError(
                f"lazyshard: --shard-size {self.shard_size} must divide the job's {size} ranks, "
                "and the wrapper's process group must have them all."
            )
        return self.options | {"group": _mesh(dist.group.WORLD, self.shard_size)}

    def _sending_itself(self, get_data: Function) -> Function:
        """A spawned child unpickles that before it imports the program."""
        return lambda name: get_data(name) | {"lazyshard": _Installed(self)}

    def _through_launcher(self, command: Sequence[str]) -> list[str]:
        python, *words = command
        is_launched = words[:2] == ["-m", "lazyshard"]  # One package may take it from another.
        return [python, *words] if is_launched else [python, "-m", "lazyshard", *self.flags, *words]

    def _launching(self, get_command: Function) -> Function:
        return lambda: self._through_launcher(get_command())

    def _launching_hydra(self, get_command: Function) -> Function:
        def command_and_folder(local_rank: int) -> tuple[list[str], str]:
            command, folder = get_command(local_rank)
            return self._through_launcher(command), folder

        return command_and_folder


@functools.cache
def _mesh(world: dist.ProcessGroup, shard_size: int) -> Any:
    has_device = dist.get_backend(world) != "gloo" and torch.accelerator.is_available()
    device = torch.accelerator.current_accelerator() if has_device else None
    shape = world.size() // shard_size, shard_size
    return dist.init_device_mesh(device.type if device else "cpu", shape)


@dataclasses.dataclass
class _Installed:
    job: Job

    def __reduce__(self) -> tuple[Any, ...]:
        return Job.install, (self.job,)
