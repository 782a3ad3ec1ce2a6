"""Programs that would deadlock a GPU, unless every collective is agreed first and has one order."""

import datetime
import random
import time

import pytest
import sim
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, placed, probe, train
from everywhere import under
from ranks import DEVICE_TRANSPORTS, Ranks, on_ranks, rank_device
from torch import nn
from torch.testing import assert_close
from twins import Twins, gradients, weights

import lazyshard

pytestmark = pytest.mark.core


def trained_twins(features=(), **options):
    twins = Twins(features, Net(depth=6), **options)
    train(twins.env, twins.sharded)
    with twins.averaging():
        train(twins.env, twins.plain)
    return twins


def all_reduce(group=None):
    dist.all_reduce(total := placed(torch.ones(1)), group=group)
    return total


@on_ranks(3, DEVICE_TRANSPORTS, "sim")
def test_one_rank_gathers_before_the_programs_collective_and_the_others_after():
    twins = trained_twins()
    total = all_reduce() if dist.get_rank() > 0 else None
    actual = probe(twins.sharded).cpu()
    assert (all_reduce() if total is None else total).item() == 3
    assert_close(actual, probe(twins.plain).cpu())


@pytest.mark.simulated
@on_ranks(2, DEVICE_TRANSPORTS, "sim")
def test_one_rank_reads_while_the_other_is_blocked_in_its_first_collective():
    group = dist.new_group()
    twins = Twins()
    with sim.lazy_connections(), sim.patience(5):
        if dist.get_rank() == 0:
            assert_close(probe(twins.sharded), probe(twins.plain))
        assert all_reduce(group).item() == 2


def add_collectives(model, group):
    """As SyncBatchNorm or tensor parallelism would, at a pace that differs by rank."""
    pace = random.Random(dist.get_rank())

    def meet(*_):
        time.sleep(pace.choice([0, 0, 0.002, 0.02]))
        dist.all_reduce(torch.ones(1, device=rank_device()), group=group)

    for block in model.blocks:
        block.up.register_forward_hook(meet)
        block.norm.register_forward_hook(lambda *args: args[2].register_hook(meet) and None)


@under(
    (3, "sim", "c10d", ""),
    (3, "sim", "peer", ""),
    (4, "sim", "c10d", "hybrid"),
    (4, "sim", "peer", "hybrid"),
)
def test_the_programs_collectives_between_gathers_and_buckets_keep_one_order(features):
    twins = Twins(features, Net(depth=6))
    add_collectives(twins.sharded, dist.new_group())
    train(twins.env, twins.sharded)
    assert lazyshard.stats(twins.sharded).requests == 0
    with twins.averaging():
        train(twins.env, twins.plain)
    assert_close(weights(twins.sharded), weights(twins.plain))


@on_ranks(3, ["c10d"], "sim")
def test_models_on_two_groups_keep_one_order():
    pairs = [Twins(model=Net(depth=4), group=dist.new_group()) for _ in range(2)]
    pace, x = random.Random(dist.get_rank()), placed(PROBE) * dist.get_rank()

    def run(first, second):
        for _ in range(3):
            h = first.stem(x) + second.stem(x)
            for blocks in zip(first.blocks, second.blocks):
                for block in blocks:
                    time.sleep(pace.choice([0, 0.002]))
                    h = block(h)
            (first.head(h) + second.head(h)).square().mean().backward()

    run(*(twins.sharded for twins in pairs))
    assert [lazyshard.stats(twins.sharded).requests for twins in pairs] == [0, 0]
    with pairs[0].averaging(), pairs[1].averaging():
        run(*(twins.plain for twins in pairs))
    for twins in pairs:
        assert_close(gradients(twins.sharded), gradients(twins.plain), rtol=1e-4, atol=1e-4)


@on_ranks(2, DEVICE_TRANSPORTS, "sim")
def test_no_bucket_waits_behind_a_collective_that_this_rank_has_yet_to_start():
    """Rank 1 waits for its device first, which a bucket of rank 0's would keep from ending."""
    model = placed(nn.Sequential(*(nn.Linear(200, 200, bias=False) for _ in range(6))))
    lazyshard.shard(model, strategy="shard_grad_op")
    total, h = torch.ones(1, device=rank_device()), placed(torch.ones(200)).requires_grad_()
    inputs = h
    output = model(h)
    expected = torch.autograd.grad(output.sum(), model[0].weight, retain_graph=True)[0]

    def meet(_):
        if dist.get_rank() == 1:
            torch.accelerator.synchronize()
        dist.all_reduce(total)

    (inputs if dist.get_rank() == 1 else output).register_hook(meet)
    output.sum().backward()
    assert total.item() == 2
    assert_close(lazyshard.full_tensor(model[0].weight.grad), expected)


@on_ranks(2, ["c10d"], "sim")
def test_a_declined_prefetch_is_requested_behind_the_readers_of_another_stream():
    model = lazyshard.shard(placed(nn.Sequential(*(nn.Linear(200, 200) for _ in range(6)))))
    side, biases = torch.Stream(rank_device()), [layer.bias.detach() for layer in model]
    expected = [lazyshard.full_tensor(bias) for bias in biases]
    for _ in range(2):  # The first teaches rank 0 what to prefetch.
        before = lazyshard.stats(model).requests
        with side:
            biases[0].clone()
        biases[1].clone()
        biases[2].clone()  # Rank 0 prefetches the last unit over what this stream has read.
        if dist.get_rank() == 0:
            with side:
                actual = biases[-1].clone()
            torch.accelerator.synchronize()
            assert_close(actual, expected[-1])
            assert lazyshard.stats(model).requests == before + 1
        dist.all_reduce(torch.ones(1))
        with lazyshard.collective():  # So nothing follows that unit, whose prefetch would wait too.
            pass


def evaluate_while_the_other_sleeps():
    twins = trained_twins(timeout=datetime.timedelta(seconds=2))
    store = dist.group.WORLD.get_group_store()
    if dist.get_rank() == 0:
        for _ in range(30):  # One wait for each would outlast the test.
            assert_close(probe(twins.sharded), probe(twins.plain))
        store.set("evaluated", "")
    store.wait(["evaluated"])
    train(twins.env, twins.sharded)
    before = lazyshard.stats(twins.sharded).requests
    train(twins.env, twins.sharded)
    assert lazyshard.stats(twins.sharded).requests == before


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_lone_reader_gives_up_on_silent_ranks_once(device):
    with Ranks(2, device) as ranks:
        ranks.run(evaluate_while_the_other_sleeps)


@on_ranks(2, DEVICE_TRANSPORTS, "sim")
def test_clipping_by_different_numbers_is_an_error_though_the_factor_stays_on_the_device():
    for options in {"max_norm": 0.01 * (1 + dist.get_rank())}, {"norm_type": 1 + dist.get_rank()}:
        model = lazyshard.shard(Net(), group=dist.new_group())
        model(placed(PROBE)).sum().backward()
        with pytest.raises(dist.DistError, match="different (values|writes)"):
            nn.utils.clip_grad_norm_(model.parameters(), **{"max_norm": 0.01} | options)
            torch.optim.SGD(model.parameters()).step()
