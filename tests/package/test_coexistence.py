"""Threads, strangers, many models and many groups: none disturbs a job, and none is leaked."""

import contextlib
import gc
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from cases.common import Net, adam, batch, mse, probe, train
from everywhere import under
from features import grid
from parity import Env
from ranks import Ranks, on_ranks
from torch import nn
from torch.testing import assert_close
from twins import Twins, weights

import lazyshard


@under(
    (3, "cpu", "c10d", ""),
    (3, "cpu", "shm", ""),
    (3, "cpu", "c10d", "bfloat16+specs"),
    (3, "sim", "c10d", ""),
)
def test_forwards_from_several_threads(features):
    twins = Twins(features, Net(depth=6))
    for step in range(2):
        train(twins.env, twins.sharded, steps=range(3 * step, 3 * step + 3))
        twins.plain.load_state_dict(twins.sharded.state_dict())
        inputs = [batch(twins.env, seed)[0] for seed in range(12)]
        with ThreadPoolExecutor(4) as pool:
            outputs = list(pool.map(lambda x: probe(twins.sharded, x), inputs))
            losses = list(
                pool.map(lambda seed: mse(twins.sharded, batch(twins.env, seed)), range(4))
            )
        assert_close(outputs, [probe(twins.plain, x) for x in inputs])
        assert_close(losses, [mse(twins.plain, batch(twins.env, seed)) for seed in range(4)])


@on_ranks(2)
def test_a_thread_that_waits_for_data_does_not_hold_up_another():
    """Rank 0's first thread needs a write that rank 1 makes only after the second has read."""
    first, second = (lazyshard.shard_tensor(torch.ones(4)) for _ in range(2))
    first.requires_grad_().sum().backward()
    nn.utils.get_total_norm([first.grad])
    first.grad = None
    first.sum().backward()  # This one leaves the norm known, so clipping waits for nobody.
    if dist.get_rank() == 1:
        dist.barrier()
    nn.utils.clip_grad_norm_([first], 1.0)
    if dist.get_rank() == 0:
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(first.grad.sum)
            time.sleep(0.2)
            assert second.sum() == 4 and not waiting.done()
            dist.barrier()
            assert waiting.result().round() == 2


@on_ranks(2, ["c10d"])
def test_a_stale_pointer_reads_poison():
    weight = lazyshard.shard(nn.Linear(64, 64)).weight.detach()
    with lazyshard.gathered(weight):
        blocks = [torch.empty(4096) for _ in range(64)]  # So that the heap does not shrink past it.
        stale = torch.from_dlpack(weight)
        assert stale.isfinite().all()
    # The allocator reuses a freed block from its start.
    assert stale[-4:-1].view(torch.int32).eq(-1).all() and blocks


@on_ranks(3)
def test_two_runs_with_one_seed_give_the_same_bits():
    def run(delays):
        torch.manual_seed(0)
        model = lazyshard.shard(Net(depth=4))
        model.blocks[1].register_forward_hook(lambda *_: time.sleep(delays.choice([0, 0.03])))
        optimizer = adam(model)
        for step in range(6):
            mse(model, batch(Env(True, ""), step)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    assert_close(*(run(random.Random(seed + dist.get_rank())) for seed in (0, 10)), rtol=0, atol=0)


def census():
    gc.collect()
    maps = Path("/proc/self/maps").read_text()
    return (
        len(os.listdir("/proc/self/task")),
        len(os.listdir("/proc/self/fd")),
        maps.count("memfd:lazyshard"),
    )


@on_ranks(2)
def test_a_thousand_dropped_models_leave_nothing():
    def make_and_drop(count):
        for _ in range(count):
            model = lazyshard.shard(
                nn.Linear(30, 30), mixed_precision=lazyshard.MixedPrecision(torch.half)
            )
        model(torch.ones(30)).sum().backward()
        return census(), len(gc.get_objects())

    (before, objects), (after, objects_after) = make_and_drop(5), make_and_drop(1000)
    assert before == after and objects_after - objects < 100


@on_ranks(2, ["c10d"])
def test_destroyed_groups_leave_no_threads_or_descriptors():
    def use_new_groups(count):
        for _ in range(count):
            group = dist.new_group()
            lazyshard.shard(nn.Linear(3, 3), group=group)(torch.ones(3)).sum().backward()
            dist.destroy_process_group(group)
        del group
        for _ in range(2):
            lazyshard.shard(nn.Linear(3, 3))(torch.ones(3)).sum().backward()
        return census()

    assert use_new_groups(2) == use_new_groups(5)


def listening_ports():
    sockets = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(descriptor))
    rows = [line.split() for line in Path("/proc/self/net/tcp").read_text().splitlines()[1:]]
    own = [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    return {(address.split(":")[0], int(address.split(":")[1], 16)) for address in own}


def train_with_no_new_port():
    before = listening_ports()
    twins = Twins()
    assert before and listening_ports() == before
    with twins.averaging():
        expected = train(twins.env, twins.plain)
    assert_close(train(twins.env, twins.sharded), expected, rtol=1e-5, atol=1e-6)


def test_no_port_stays_open_for_a_stranger():
    """control/link_test.cpp has the strangers who come while it is open."""
    with Ranks(2) as ranks:
        ranks.run(train_with_no_new_port)


@on_ranks(4)
def test_models_on_overlapping_groups_train_side_by_side():
    whole, hybrid = Twins(), Twins(["hybrid"])
    row = Twins(group=grid()["shard"])
    ddp = nn.parallel.DistributedDataParallel(row.plain, process_group=grid().get_group("shard"))
    for model in whole.sharded, hybrid.sharded, row.sharded, ddp:
        train(whole.env, model)
    with whole.averaging():
        train(whole.env, whole.plain)
    assert_close(
        [weights(t.sharded) for t in (whole, row)], [weights(t.plain) for t in (whole, row)]
    )
    with hybrid.averaging():
        train(whole.env, hybrid.plain)
    assert_close(weights(hybrid.sharded), weights(hybrid.plain))
