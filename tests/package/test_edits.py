"""No edit is lost or unseen, and a write that fails leaves a state that can be read."""

import contextlib
import ctypes
import datetime
import time

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, train
from parity import Env
from ranks import meet_outside_collectives, on_ranks
from torch import nn
from torch.testing import assert_close
from twins import weights

import lazyshard

WAYS = [lambda t: t.mul_(2), lambda t: t.data.mul_(2), lambda t: t.numpy().__imul__(2)]


@on_ranks(3)
def test_one_ranks_edit_of_its_shard_shows_on_all_after_a_barrier_or_a_fence():
    model = lazyshard.shard(Net(), max_gathered_bytes=1 << 20)
    for edit in WAYS:
        for meet in dist.barrier, lambda: torch.ones((), requires_grad=True).backward():
            train(Env(True, ""), model)
            for _ in range(2):  # So that the gradients' norms are known in advance.
                model(PROBE).sum().backward()
                nn.utils.get_total_norm([p.grad for p in model.parameters()])
            for tensor in model.stem.bias.grad, model.stem.bias.detach():
                expected = tensor.clone()
                expected[6:12] *= 2
                dist.barrier()
                if dist.get_rank() == 1:
                    edit(lazyshard.local_shard(tensor))
                meet()
                assert_close([tensor.norm(), tensor + 0], [expected.norm(), expected])
            model.zero_grad()


@on_ranks(2)
def test_an_edit_through_an_alias_that_a_write_left_behind_raises():
    model = lazyshard.shard(Net())
    mine = lazyshard.local_shard(model.head.bias)
    model.head.bias.data.add_(1)
    dist.barrier()  # To hold it, or to read it, is no error.
    meet_outside_collectives()
    mine.copy_(mine.clone())  # It means to undo the write.
    with pytest.raises(
        dist.DistError, match="edited 'head.bias' through a local_shard from before"
    ):
        model.head.bias.sum()


@on_ranks(2)
def test_a_write_that_fails_on_every_rank_leaves_the_old_values():
    model = lazyshard.shard(Net(), timeout=datetime.timedelta(minutes=30))
    expected = weights(model)
    time.sleep(0.5 * dist.get_rank())
    with contextlib.suppress(RuntimeError):
        model.head.bias.data.add_(torch.ones(4, dtype=torch.complex64))
    if dist.get_rank() == 0:
        assert_close(weights(model), expected)


@on_ranks(2, ["c10d"])
def test_what_assignments_replace_is_freed_without_a_backward():
    model = lazyshard.shard(nn.Linear(1024, 1024, bias=False))
    with torch.profiler.profile() as profile:
        for value in range(20):
            model.weight.data = torch.full((1024, 1024), float(value))
    fences = sum(event.name.startswith("lazyshard::fence") for event in profile.events())
    assert fences == 2 and model.weight[0, 0] == 19  # One for each 16 MB on a rank.


@on_ranks(2)
def test_whole_copies_count_as_gathered():
    model = lazyshard.shard(Net())
    sizes = [p.nbytes for p in model.parameters()]
    lazyshard.full_tensor(model.stem.weight)
    assert lazyshard.stats(model).peak_gathered_bytes == sizes[0]
    with lazyshard.summon_full_params(model, writeback=False):
        pass
    after = lazyshard.stats(model)
    assert (after.gathered_bytes, after.peak_gathered_bytes) == (0, sum(sizes))


class WritesThroughAPointer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctypes.memset(weight.data_ptr(), 0, 4)
        return torch.ones((), requires_grad=True)


@on_ranks(2)
def test_a_kernels_write_to_a_weight_raises():
    model = lazyshard.shard(Net())
    with pytest.raises(dist.DistError, match="wrote to 'head.bias' through its data pointer"):
        WritesThroughAPointer.apply(model.head.bias).backward()
