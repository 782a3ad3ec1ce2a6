"""A model is sharded by lazyshard or wrapped by something else, never both."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import lazyshard
from integrations.common import on_two_ranks, tiny_gpt2
from integrations.test_trainer import trained


def refusal(wrapper, advice=""):
    return pytest.raises(RuntimeError, match=f"is sharded.*wrapped in {wrapper}\\..*{advice}")


@on_two_ranks
def test_wrappers_refuse_a_sharded_model(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    sharded = lambda: lazyshard.shard(nn.Linear(4, 4))
    with refusal("DistributedDataParallel"):
        DistributedDataParallel(sharded())
    with refusal("FullyShardedDataParallel"):
        FullyShardedDataParallel(sharded(), device_id=torch.device("cpu"))
    with refusal("fully_shard"):
        fully_shard(sharded(), mesh=init_device_mesh("cpu", (2,)))


@on_two_ranks
def test_stock_trainers_name_their_replacements(folder):
    import accelerate

    from integrations import lit

    with refusal("DistributedDataParallel", "lazyshard.hf.Trainer"):
        trained(folder, lazyshard.shard(tiny_gpt2()), stock=True)
    with refusal("DistributedDataParallel", "lazyshard.hf.Accelerator"):
        accelerate.Accelerator(cpu=True).prepare(lazyshard.shard(nn.Linear(4, 4)))
    with refusal("DistributedDataParallel", "lazyshard.lightning.Strategy"):
        lit.fit(lazyshard.shard(lit.Model()), "ddp")


@on_two_ranks
def test_shard_refuses_a_wrapped_model(folder):
    wrapped = DistributedDataParallel(nn.Linear(4, 4))
    for model in wrapped, nn.Sequential(wrapped):
        with pytest.raises(ValueError, match="already wrapped in DistributedDataParallel"):
            lazyshard.shard(model)
    assert not lazyshard.is_sharded(wrapped.module.weight)
