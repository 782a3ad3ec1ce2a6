"""Ranks that wait at a fence while others wait in a collective of the program's own."""

import concurrent.futures
import re
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, placed
from features import options_for
from launch import start_ranks
from ranks import Ranks, on_ranks

import lazyshard

COLLECTIVES = {
    "allreduce_": lambda loss: dist.all_reduce(loss),
    "barrier": lambda _: dist.barrier(),
    "allgather_": lambda loss: dist.all_gather([loss.clone() for _ in range(4)], loss),
}


def skip_a_backward(collective, skippers, features):
    model = Net()
    lazyshard.shard(model, **options_for(features, model))
    try:
        for step in range(3):
            loss = model(placed(PROBE)).sum()
            if step != 1 or dist.get_rank() not in skippers:
                loss.backward()
            COLLECTIVES[collective](loss.detach())
            loss.item()
    except dist.DistError as error:
        return str(error)
    return "no error"


@pytest.mark.parametrize(
    ("collective", "skippers", "transport", "features"),
    [
        ("allreduce_", [3], "shm", ()),
        ("barrier", [0, 1, 2], "c10d", ()),
        ("allgather_", [2, 3], "c10d", ("hybrid",)),
    ],
)
def test_a_skipped_backward_is_named_on_every_rank(collective, skippers, transport, features):
    with Ranks(4) as ranks:
        messages = ranks.run(
            skip_a_backward,
            collective,
            skippers,
            features,
            transport=transport,
            survivors=range(4),
            seconds=30,
        )
    for message in messages:
        found = re.match(
            rf"lazyshard: rank (\d) is at backward\(\) while rank (\d) .* own c10d::{collective}\.",
            message,
        )
        assert found and int(found[1]) not in skippers and int(found[2]) in skippers, message


def write_alone_then_read():
    model = lazyshard.shard(Net())
    model(PROBE).sum().backward()
    with pytest.raises(dist.DistError) as caught:
        if dist.get_rank() == 0:
            torch.nn.utils.clip_grad_norm_(model.head.weight, 1.0)
            model.head.weight.grad.sum()
        dist.barrier()
    return str(caught.value)


@pytest.mark.parametrize("transport", ["c10d", "shm"])
def test_so_is_a_write_that_the_others_skip_on_their_way_to_a_barrier(transport):
    with Ranks(3) as ranks:
        for message in ranks.run(
            write_alone_then_read, transport=transport, survivors=range(3), seconds=20
        ):
            assert re.match(
                "lazyshard: rank 0 made .*mul_ on .*'head.weight'.* rank 2 .*c10d::barrier",
                message,
            )


def test_so_is_one_that_waits_on_an_accelerator():
    with Ranks(2, "sim") as ranks:
        (message,) = ranks.run(skip_a_backward, "allreduce_", [1], (), survivors=[0], seconds=30)
    assert "rank 0 is at backward() while rank 1 waits for it" in message


def test_a_rank_that_has_finished_does_not_leave_the_others_in_a_barrier():
    results = start_ranks(
        2,
        """
model = lazyshard.shard(torch.nn.Linear(5, 5))
import ctypes  # Some releases of torch would close the group with Python, which ends the barrier.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(dist.group.WORLD))
if rank == 1:
    dist.barrier()
""",
    )
    for _, output in results:
        assert "rank 0 is at the end of the program while rank 1 waits for it" in output
    assert results[1][0] == 1


def wait_for_a_slow_rank():
    """Each pause outlasts a heartbeat, and in none of them do ranks wait for each other."""
    model, rank = lazyshard.shard(Net()), dist.get_rank()
    pair, total = dist.new_group([0, 2]), torch.ones(())

    def step(slow):
        time.sleep(1.3 if rank == slow else 0)
        model(PROBE).sum().backward()

    time.sleep(1.3 if rank == 2 else 0)  # Rank 1 is at the fence, and outside the group.
    if rank != 1:
        dist.all_reduce(total, group=pair)
    step(slow=None)

    work = dist.all_reduce(total, async_op=True) if rank == 0 else None
    step(slow=0)
    (work or dist.all_reduce(total, async_op=True)).wait()

    with concurrent.futures.ThreadPoolExecutor() as pool:  # As a checkpoint in the background.
        saving = pool.submit(lambda: (time.sleep(1.5 * (rank > 0)), dist.all_reduce(total)))
        step(slow=0)
        saving.result()

    if rank < 2:
        (dist.recv if rank else dist.send)(total, 1 - rank)
    dist.broadcast(total, 0)
    step(slow=0)
    return total.item(), model.head.bias.grad[0].item()


def test_a_slow_rank_is_not_mistaken_for_a_stuck_one(world):
    assert world(3).run(wait_for_a_slow_rank) == [(15, 4 * len(PROBE))] * 3


@on_ranks(2, transports=["c10d"])
def test_a_collective_that_has_ended_keeps_nothing_alive():
    model = lazyshard.shard(Net())
    tensor = torch.ones(3)
    dist.all_reduce(tensor)
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    for _ in range(500):  # gloo's worker lets go a moment after the wait ends.
        time.sleep(0.01 if storage() is not None else 0)
    assert storage() is None and lazyshard.is_sharded(model.head.bias)


@on_ranks(3, ["c10d"], "sim")
def test_a_rank_that_waits_in_a_collective_serves_those_that_still_read_its_operand():
    model = lazyshard.shard(Net().to(placed(PROBE).device))
    expected = lazyshard.full_tensor(model.head.bias) * 3
    time.sleep(0.3 * (dist.get_rank() != 1))
    dist.all_reduce(model.head.bias.data)
    torch.testing.assert_close(lazyshard.full_tensor(model.head.bias).cpu(), expected.cpu())
