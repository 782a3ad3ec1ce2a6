"""The options and guards of `torch.ops.lazyshard`, with no help from the package."""

import pytest
import torch
import torch.distributed as dist
from cases.common import Net
from ranks import on_ranks, rank_device
from torch.testing import assert_close

ops = torch.ops.lazyshard


def shard(group=None, **options):
    torch.manual_seed(0)
    model = Net().cpu()
    named = dict(model.named_parameters())
    name = (group or dist.group.WORLD).group_name
    ops.shard_parameters([*named.values()], [*named], name, **options)
    return model


def loss_of(model, rank, parameters):
    x = torch.randn(4, model.stem.in_features, generator=torch.Generator().manual_seed(rank))
    named = dict(zip(dict(model.named_parameters()), parameters))
    return torch.func.functional_call(model, named, x.to(parameters[0])).float().square().mean()


def assert_averages(model, dtype=torch.float32):
    parameters = list(model.parameters())
    plain = [ops.full_tensor(p).requires_grad_() for p in parameters]
    ops.backward(loss_of(model, dist.get_rank(), ops.cast_for_forward(parameters)))
    for rank in range(dist.get_world_size()):
        loss_of(model, rank, [p.to(dtype) for p in plain]).backward()
    for ours, theirs in zip(parameters, plain):
        assert ops.is_sharded(ours.grad)
        assert_close(ops.full_tensor(ours.grad), theirs.grad / dist.get_world_size())


@on_ranks(4)
def test_strategies_and_specs():
    row, _ = dist.new_subgroups(2)
    column, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    for options, share in (
        ({"strategy": "no_shard"}, 1),
        ({"strategy": "shard_grad_op"}, 1 / 4),
        ({"group": row, "replicate_group_name": column.group_name}, 1 / 2),
        ({"specs": {"head.*": (0, ["rank:3", "rank:1"])}}, dist.get_rank() % 2 / 2),
    ):
        model = shard(**options)
        assert ops.local_shard(model.head.weight).numel() == model.head.weight.numel() * share
        assert_averages(model)


@on_ranks(3, ["c10d"], "sim")
def test_devices_offload_and_mixed_precision():
    options = {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
    model = shard(device=rank_device(), cpu_offload=True, **options)
    weight = model.head.weight
    assert weight.device == rank_device() and ops.local_shard(weight).is_cpu
    assert ops.cast_for_forward([weight])[0].dtype == torch.bfloat16
    assert_averages(model, torch.bfloat16)


@on_ranks(3, ["c10d"])
def test_a_tensor_with_a_dimension_or_placements():
    values, group, rank = (
        torch.arange(12.0).view(2, 6),
        dist.group.WORLD.group_name,
        dist.get_rank(),
    )
    assert_close(ops.local_shard(ops.shard(values, group, dim=1)), values.chunk(3, 1)[rank])
    rows = ops.shard(values, group, placements=["rank:2/cpu", "rank:0/cpu"])
    assert_close(ops.local_shard(rows), [values[1:], values[:0], values[:1]][rank])
    with pytest.raises(ValueError, match="on rank 1, the spec of the tensor names rank 7"):
        ops.shard(values, group, placements=["rank:7" if rank == 1 else "rank:0"])


@on_ranks(3)
def test_guards():
    model = shard()
    parameters, bias = list(model.parameters()), model.head.bias
    for completed in False, True:
        before = ops.full_tensor(bias)
        handle = ops.enter_summon_full_params(parameters)
        bias.detach().numpy()[0] += 1
        ops.leave_summon_full_params(handle, completed)
        assert ops.is_sharded(bias) and ops.full_tensor(bias)[0] == before[0] + completed

    handle = ops.enter_gathered([bias])
    assert bias.data_ptr() != 0
    ops.leave_gathered(handle)
    with pytest.raises(RuntimeError, match="lazyshard"):
        bias.data_ptr()
    with pytest.raises(ValueError, match="not a handle"):
        ops.leave_gathered(-1)

    handle = ops.enter_no_sync(parameters)
    ops.backward(bias.sum() * dist.get_rank())
    ops.leave_no_sync(handle)
    assert not ops.is_sharded(bias.grad) and bias.grad[0] == dist.get_rank()
    ops.backward(bias.sum())
    assert ops.is_sharded(bias.grad) and bias.grad[0] == 2


@on_ranks(2)
def test_replaced_data_is_sharded_again_until_unshard():
    model = shard()
    model.head.weight.data = torch.ones(model.head.weight.shape)
    assert_averages(model)
    ops.unshard(list(model.parameters()))
    ops.backward(model.head.bias.sum())
    assert not any(map(ops.is_sharded, model.parameters()))
