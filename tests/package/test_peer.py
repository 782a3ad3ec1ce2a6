"""The peer transport: its probe, its waits, and what is left of it after a death."""

import datetime
import gc
import logging
import os
import signal
import time
from unittest import TestCase

import pytest
import sim
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, placed, probe, sgd, train
from everywhere import under
from parity import Env
from ranks import RankFailure, Ranks, meet_outside_collectives, on_ranks, rank_device
from torch import nn
from torch.testing import assert_close
from twins import Twins, weights

import lazyshard
from lazyshard import _native

pytestmark = pytest.mark.core


def transport_of(model):
    return set(_native.units_of(list(model.parameters()))[1])


@on_ranks(3, ["auto"], "sim")
def test_auto_takes_it_and_stats_count_what_the_allocator_does_not():
    group = dist.new_group()
    small = lazyshard.shard(placed(nn.Linear(2, 2)), group=group)
    model = lazyshard.shard(placed(nn.Linear(3000, 3000)), group=group)
    assert transport_of(model) == {"peer"} and "transport peer" in lazyshard.summary(model)
    figures = lazyshard.stats(model)
    del model
    gc.collect()
    with lazyshard.collective():
        pass
    freed = figures.arena_bytes - lazyshard.stats(small).arena_bytes
    assert figures.shard_bytes <= freed <= figures.shard_bytes + 2**21


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("denied", "rank 1 could not map a peer's device memory"),
        ("broken", "rank 1 could not read .* other bytes"),
        ("silent", "could not read .*a signal did not arrive"),
    ],
)
def test_a_failed_probe_makes_every_rank_fall_back_and_say_why(world, fault, reason):
    world(3, "sim").run(fall_back, fault, reason, transport="auto")


def fall_back(fault, reason):
    options = {"group": dist.new_group(), "timeout": datetime.timedelta(seconds=2)}
    with sim.peer_fault(fault if dist.get_rank() == 1 else ""):
        with pytest.raises(ValueError, match=f"transport='peer' cannot be used: .*{reason}"):
            lazyshard.shard(Net(), transport="peer", **options)
        with TestCase().assertLogs("lazyshard", logging.INFO) as logs:
            twins = Twins(**options)
    TestCase().assertRegex(logs.output[0], f"using the c10d transport.*{reason}")
    assert transport_of(twins.sharded) == {"c10d"}
    assert_close(probe(twins.sharded), probe(twins.plain))
    dist.barrier()


@on_ranks(2, ["auto"], "sim")
def test_it_is_not_for_shards_on_the_host():
    for model, options in (Net().cpu(), {}), (Net(), {"cpu_offload": True}):
        with pytest.raises(ValueError, match="transport='peer' serves shards that are on an acc"):
            lazyshard.shard(model, transport="peer", **options)
    assert transport_of(lazyshard.shard(Net(), cpu_offload=True)) == {"c10d"}


def read_alone():
    twins = Twins(model=Net(depth=6))
    train(twins.env, twins.sharded)
    with twins.averaging():
        train(twins.env, twins.plain)
    before = lazyshard.stats(twins.sharded)
    if dist.get_rank() == 0:
        time.sleep(0.2)
        assert_close(probe(twins.sharded), probe(twins.plain))
        assert_close(weights(twins.sharded), weights(twins.plain))
        after = lazyshard.stats(twins.sharded)
        assert after.requests == before.requests and after.gathers > before.gathers
    dist.all_reduce(total := placed(torch.ones(1)))
    assert total.item() == dist.get_world_size()


@pytest.mark.parametrize("size", [2, 3])
def test_a_lone_read_takes_no_request_while_the_others_are_in_an_all_reduce(world, size):
    world(size, "sim").run(read_alone, transport="peer")


@on_ranks(3, ["peer"], "sim")
def test_casts_follow_every_kind_of_write():
    twins = Twins(("bfloat16",), Net(depth=3))

    def write(model, way):
        weight = model.blocks[0].up.weight
        if way == "in a scope, after a read":
            with lazyshard.collective():
                dist.barrier()
                if dist.get_rank() == 0 and model is twins.sharded:
                    lazyshard.full_tensor(weight)  # Its owners then write to copies.
                dist.barrier()
                weight.mul_(2)
        else:
            weight.add_(1)

    for way in "in a scope, after a read", "outside":
        for model in twins.sharded, twins.plain:
            with torch.no_grad():
                write(model, way)
            torch.ones(1, requires_grad=True).backward()  # Fences, and no step.
        before = lazyshard.stats(twins.sharded).requests
        assert_close(probe(twins.sharded), probe(twins.plain))
        assert lazyshard.stats(twins.sharded).requests == before


@on_ranks(2, ["peer"], "sim")
def test_a_scope_may_read_and_write_on_streams_of_its_own():
    twins, main = Twins(), torch.accelerator.current_stream()
    streams = [torch.Stream(rank_device()) for _ in range(6)]
    for model in twins.sharded, twins.plain:
        probe(model)
        sums, parameters = [], [p.detach() for p in model.parameters()]
        for stream in streams:
            stream.wait_stream(main)
        with lazyshard.collective():
            for stream, p in zip(streams, parameters):
                with stream:
                    sums.append(p.flip(0))
            for stream, p in zip(streams, parameters):
                with stream:
                    p.mul_(2)
        if model is twins.plain:
            torch.accelerator.synchronize()
        probe(model)
        torch.accelerator.synchronize()
    assert_close(weights(twins.sharded), weights(twins.plain))


@on_ranks(2, ["peer", "c10d"], "sim")
def test_a_unit_that_one_stream_has_gathered_is_ready_for_another():
    twins, side = Twins(model=Net(depth=6)), torch.Stream(rank_device())
    actual = []
    with torch.no_grad():
        for block in twins.sharded.blocks:
            block.up.bias.clone()
            with side:
                actual.append(block.up.weight.clone())
    torch.accelerator.synchronize()
    assert_close(actual, [block.up.weight for block in twins.plain.blocks])


@on_ranks(2, ["peer", "c10d"], "sim")
def test_a_lone_norm_is_not_matched_with_one_that_follows_a_collective():
    weight = lazyshard.shard(Net()).head.weight.detach()
    expected, total = lazyshard.full_tensor(weight).norm().item(), placed(torch.ones(1))
    if dist.get_rank() == 0:
        time.sleep(0.005)
        assert_close(weight.norm().item(), expected, rtol=1e-5, atol=0)
    dist.all_reduce(total)
    assert_close(weight.norm().item(), expected, rtol=1e-5, atol=0)


@under((2, "sim", "peer", ""), (2, "sim", "peer", "bfloat16"))
def test_an_edit_of_a_local_shard_does_not_reach_a_read_from_before_a_host_barrier(features):
    twins = Twins(features)
    alias, whole = lazyshard.local_shard(twins.sharded.head.weight), twins.plain.head.weight.data
    for _ in range(2):
        before = probe(twins.sharded), probe(twins.plain)
        dist.all_reduce(torch.ones(1))
        alias.mul_(2), whole.mul_(2)
        for _ in range(2):  # The second meeting finds nothing new.
            torch.ones(1, requires_grad=True).backward()
        requests = lazyshard.stats(twins.sharded).requests
        assert_close((before[0], probe(twins.sharded)), (before[1], probe(twins.plain)))
        assert lazyshard.stats(twins.sharded).requests == requests


@on_ranks(2, ["peer"], "sim")
def test_a_write_on_another_stream_comes_home_before_anyone_reads_there():
    model, side = lazyshard.shard(Net()), torch.Stream(rank_device())
    weight = model.head.weight.detach()
    expected = lazyshard.full_tensor(weight).cpu()
    for _ in range(20):  # Either rank may be first to read after the fence.
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            weight.add_(1)
        leaf = torch.ones(1, requires_grad=True)
        leaf.register_hook(lambda _: assert_close(weight.cpu(), expected.add_(1)))
        leaf.backward()


def leave_before_a_device_is_done():
    """Rank 1's last promise is behind a collective with rank 2, which shards nothing."""
    row, pair = dist.new_group([0, 1]), dist.new_group([1, 2])
    store, x = dist.group.WORLD.get_group_store(), placed(torch.ones(1))
    if dist.get_rank() == 2:
        store.wait(["stepped"])
        time.sleep(0.5)
        store.set("joined", "")
        dist.all_reduce(x, group=pair)
        return x.item() == 2
    model = lazyshard.shard(Net(), group=row)
    if dist.get_rank() == 1:
        dist.all_reduce(x, group=pair, async_op=True).wait()
    sgd(model).step()
    store.set("stepped", "")
    return _native.leave(False) and store.check(["joined"])


@pytest.mark.simulated
def test_no_rank_leaves_while_a_stream_needs_another():
    with Ranks(3, "sim") as ranks:
        assert all(ranks.run(leave_before_a_device_is_done, transport="peer", survivors=range(3)))


def train_and_write():
    model = lazyshard.shard(placed(nn.Sequential(*(nn.Linear(200, 200) for _ in range(6)))))
    optimizer, x = sgd(model), placed(torch.ones(200))
    model(x).sum().backward()
    optimizer.step()
    with torch.no_grad():
        model(x)
    optimizer.step()
    model(x).sum().backward()
    torch.accelerator.synchronize()


def list_waits():
    train_and_write()
    torch.ops.sim.take_waits()
    train_and_write()
    return torch.ops.sim.take_waits()


def train_without(wait):
    torch.ops.sim.drop_wait(wait)
    train_and_write()


# The window's readers, the pull and the sum; and for signals, `written`, `pulled` and `filled`.
WAITS = 6


@pytest.mark.simulated
@pytest.mark.parametrize("index", range(WAITS))
def test_training_races_without_any_one_of_its_waits(index):
    with Ranks(2, "sim") as ranks:
        waits, theirs = ranks.run(list_waits, transport="peer")
        assert len(waits) == WAITS and waits == theirs
        with pytest.raises(RankFailure, match="(stream|arena) race|block reused too early"):
            ranks.run(train_without, waits[index], transport="peer")


def step_behind_a_collective(timeout):
    """Rank 1 promises its new weights, but its stream is behind a collective that never ends."""
    model = lazyshard.shard(Net(), timeout=datetime.timedelta(seconds=timeout))
    optimizer = sgd(model)
    train(Env(True, ""), model, optimizer)
    model(placed(PROBE)).sum().backward()
    x = torch.ones(1, device=rank_device())
    torch.accelerator.synchronize()
    if dist.get_rank() == 1:
        dist.all_reduce(x, async_op=True).wait()
    optimizer.step()
    return model


def outlive_a_peer(read):
    weight = step_behind_a_collective(60).head.weight.detach()
    meet_outside_collectives()
    if dist.get_rank() == 1:
        time.sleep(0.5)  # Until rank 0 is waiting for its copy.
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistError, match="rank 1 exited or was killed"):
        READS[read](weight)
    torch.accelerator.synchronize()
    assert not sim.take_violations()


READS = {
    "full_tensor": lazyshard.full_tensor,
    "cpu": torch.Tensor.cpu,
    "local_shard": lambda weight: (weight.clone(), lazyshard.local_shard(weight)),
}


@pytest.mark.simulated
@pytest.mark.parametrize("read", READS)
def test_a_dead_peer_leaves_no_stream_stuck_and_no_stale_value_to_save(read):
    with Ranks(2, "sim") as ranks:
        ranks.run(outlive_a_peer, read, transport="peer", survivors=[0])


def outwait_a_peer():
    model = step_behind_a_collective(1)
    if dist.get_rank() == 1:
        time.sleep(100)
    with pytest.raises(dist.DistError, match="the device of rank 1 has made no progress for 1 s"):
        model.head.weight.detach().cpu()


@pytest.mark.simulated
def test_a_device_that_never_keeps_its_promise_is_named():
    with Ranks(2, "sim") as ranks:
        ranks.run(outwait_a_peer, transport="peer", survivors=[0])
