"""Where values that differ between ranks cannot give DDP's result, every rank raises."""

import re
import time

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, placed
from everywhere import under
from parity import Env
from ranks import Ranks, meet_outside_collectives, on_ranks
from torch import nn

import lazyshard
from package.test_differing_values import WRITES, fail_on_one_rank, scaled_step

pytestmark = pytest.mark.core


@under((3, "cpu", "c10d", ""), (2, "cpu", "shm", "specs"), (2, "sim", "peer", ""))
def test_in_a_collective_scope_a_mixture_is_neither_read_nor_trained_on(features):
    names = "a tensor", "a number", "a list of numbers", "a scalar tensor", "a seed", ".data"
    for index, name in enumerate([*names, "a choice of tensor", "a failure"]):
        model = Env(True, "", features).wrap(Net(depth=1))
        model(placed(PROBE)).sum().backward()
        with pytest.raises(dist.DistError) as caught, torch.no_grad(), lazyshard.collective():
            write = WRITES.get(name, fail_on_one_rank)
            write(model.head.weight, dist.get_rank() == dist.get_world_size() - 1)
            if index % 2:
                model.head.weight.clone().cpu().tolist()
                pytest.fail(f"{name} went unnoticed")
        pattern = r"lazyshard: .*ranks? \d.*'head.weight'.*must (write the same|make the same)"
        assert re.match(pattern, str(caught.value)), (name, caught.value)
        del model, caught
        dist.all_reduce(torch.zeros(1))  # A barrier of gloo's can repeat the last one's error.


def clip_differently():
    model = lazyshard.shard(Net())
    model(PROBE).sum().backward()
    meet_outside_collectives()
    nn.utils.clip_grad_norm_(model.parameters(), 0.1 + dist.get_rank())
    return model


@on_ranks(2)
def test_loss_scales_that_differ_are_named():
    model = lazyshard.shard(Net())
    model(PROBE).sum().backward()
    with pytest.raises(dist.DistError, match="ranks 0 and 1 .*'head.weight'.* different values"):
        scaled_step(model.head.weight, dist.get_rank())


@on_ranks(2)
def test_a_change_of_shape_by_one_rank_is_named():
    model = lazyshard.shard(Net())
    meet_outside_collectives()
    if dist.get_rank() == 1:
        model.head.bias.data = torch.zeros(1)
    words = ["rank 1 is at shard", "This rank had .* resized 'head.bias'"][dist.get_rank()]
    with pytest.raises(dist.DistError, match=words):
        model(PROBE).sum().backward()


@on_ranks(2)
def test_a_rank_that_has_had_its_error_gets_no_other_from_its_own_collectives():
    model = clip_differently()
    with pytest.raises(dist.DistError, match="different values"), lazyshard.collective():
        pass
    if dist.get_rank() == 1:
        time.sleep(0.2)
        with pytest.raises(dist.DistError, match="different writes to .*'head.bias'"):
            model.head.bias.grad.sum()
        time.sleep(0.2)
    dist.all_reduce(count := torch.ones(1))
    assert count == 2


def read_while_the_others_wait():
    model = clip_differently()
    with pytest.raises(dist.DistError, match="different writes to .*'head.bias'"):
        dist.barrier()  # Every rank has written.
        if dist.get_rank() == 0:
            print(model.head.bias.grad)
        dist.barrier()


def test_ranks_that_wait_in_their_own_collective_raise_too():
    with Ranks(3) as ranks:
        ranks.run(read_while_the_others_wait, survivors=range(3), seconds=20)
