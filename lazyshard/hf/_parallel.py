"""Takes FSDP2's place in a `DistributedConfig`, beside Transformers' tensor and expert plans."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import nn

from lazyshard._api.model import shard


@dataclasses.dataclass
class _Layout:
    meshes: Any
    ep_plan: dict[str, str]

    def apply(self, model: Any, options: dict[str, Any]) -> None:
        config = model.config.distributed_config
        if config.fsdp_cpu_offload or config.fsdp_mixed_precision:
            raise ValueError(
                "lazyshard: fsdp_cpu_offload and fsdp_mixed_precision are FSDP2's. Give "
                "cpu_offload or mixed_precision in shard_options."
            )

        def shard_over(part: nn.Module, dimension: str) -> None:
            names = ("dp_replicate", dimension) if config.dp_replicate_size > 1 else dimension
            shard(part, group=self.meshes.get_mesh(names), **options)

        for name, module in model.named_modules() if config.ep_size > 1 else ():
            if self.ep_plan.get(name) == "ep_dispatch_experts":
                shard_over(module, "efsdp")
        shard_over(model, "fsdp")
        if config.ep_size > 1 and hasattr(model, "generate"):  # Each token needs every rank.
            model.generate = functools.partial(model.generate, synced_gpus=True)


def load_in_parallel(load: Callable[[], Any], options: dict[str, Any]) -> Any:
    """Collective. Each rank loads its tensor-parallel part whole, and then that is sharded."""
    if "group" in options:
        raise ValueError("lazyshard: distributed_config names the groups, so leave out `group`.")
    layouts = []

    def note(model: nn.Module, mesh_manager: Any, _: Any, ep_plan: dict[str, str]) -> nn.Module:
        layouts.append(_Layout(mesh_manager, ep_plan))
        return model

    with mock.patch("transformers.distributed.mixin.apply_fully_sharded_data_parallelism", note):
        result = load()
    for layout in layouts[:1]:  # There is none if no two ranks have the same part.
        layout.apply(result[0] if isinstance(result, tuple) else result, options)
    return result
