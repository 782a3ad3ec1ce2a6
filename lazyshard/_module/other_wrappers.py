"""Refuses a model that DDP or FSDP has wrapped: both would reduce its gradients."""

from torch import nn

from lazyshard import _compat

_WRAPPERS = {"DistributedDataParallel", "FullyShardedDataParallel", "FSDPModule"}


def check_not_wrapped(root: nn.Module) -> None:
    for cls in {type(module) for _, module in _compat.walk(root)}:
        for base in () if getattr(cls, "shards_its_module", False) else cls.__mro__:
            if base.__name__ in _WRAPPERS and base.__module__.startswith("torch."):
                raise ValueError(
                    f"lazyshard: the model is already wrapped in {base.__name__}. lazyshard.shard "
                    "replaces that wrapper, so give it the bare model."
                )
