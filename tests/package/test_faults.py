"""When something breaks, every rank says what."""

import contextlib
import datetime
import os
import re
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, adam, placed, train
from features import options_for
from parity import Env
from ranks import DEVICE_TRANSPORTS, Ranks, on_ranks

import lazyshard


def misbehave(fault, features):
    """The last rank does. The others never meet it directly on the tree, or in both directions."""
    model = Net()
    timeout = datetime.timedelta(seconds=2 if fault in ("is stopped", "stalls") else 60)
    lazyshard.shard(model, timeout=timeout, **options_for(features, model))
    optimizer, odd = adam(model), dist.get_rank() == dist.get_world_size() - 1
    train(Env(True, ""), model, optimizer)
    try:
        dist.barrier()  # A rank that is slow to leave it may hear of the fault there.
        if odd and fault in ("is killed", "is stopped", "is killed while its neighbour is busy"):
            os.kill(os.getpid(), signal.SIGSTOP if fault == "is stopped" else signal.SIGKILL)
        if fault == "is killed while its neighbour is busy" and dist.get_rank() == 1:
            time.sleep(100)
        if odd and fault == "is killed in backward":
            model.stem.bias.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        if odd and fault == "stalls":
            time.sleep(4)
        if fault in ("clips alone", "clips differently"):
            model(placed(PROBE)).sum().backward()
            torch.nn.utils.get_total_norm([model.head.bias.grad])
            model(placed(PROBE)).sum().backward()  # It leaves the norm known.
            if odd or fault == "clips differently":
                torch.nn.utils.clip_grad_norm_([model.head.bias], 0.1 + odd)
        with (
            lazyshard.no_sync(model.head)
            if odd and fault == "does not sync"
            else contextlib.nullcontext()
        ):
            for _ in range(
                {"skips a backward": 1 - odd, "makes an extra backward": 1 + odd}.get(fault, 1)
            ):
                model(placed(PROBE)).sum().backward()
        for _ in range({"skips a step": 1 - odd, "makes an extra step": 1 + odd}.get(fault, 1)):
            optimizer.step()
        model(placed(PROBE)).sum().backward()
    except dist.DistError as error:
        return str(error)
    return "no error"


@pytest.mark.parametrize(
    ("fault", "transport", "features", "pattern"),
    [
        (
            "makes an extra backward",
            "c10d",
            (),
            r"rank 0 is at optimizer.step\(\) while rank 3 is at backward",
        ),
        ("skips a step", "shm", (), r"rank 0 is at optimizer.step\(\) while rank 3 is at backward"),
        (
            "makes an extra step",
            "shm",
            ("hybrid",),
            r"rank 2 is at backward\(\) while rank 3 is at optimizer",
        ),
        (
            "clips alone",
            "c10d",
            ("no_shard",),
            "rank 3 made aten::.*mul_ on the gradient of 'head.bias'.*same writes",
        ),
        ("does not sync", "c10d", (), "under no_sync on rank 3, but not on every rank"),
        ("is killed", "c10d", ("hybrid",), "rank 3 exited or was killed"),
        ("is killed in backward", "shm", ("no_shard",), "rank 3 exited or was killed"),
        ("is killed while its neighbour is busy", "shm", (), "rank 3 exited or was killed"),
        (
            "is stopped",
            "shm",
            (),
            "timed out after 2 s(.|\n)*rank 1 is waiting(.|\n)*rank 3 does not answer",
        ),
        ("is stopped", "c10d", (), "timed out after 2 s(.|\n)*rank 3 does not answer"),
    ],
)
def test_every_rank_names_the_one_at_fault(fault, transport, features, pattern):
    survivors = [0, 2] if "busy" in fault else range(3 if fault.startswith("is ") else 4)
    with Ranks(4) as ranks:
        for message in ranks.run(
            misbehave, fault, features, transport=transport, survivors=survivors, seconds=30
        ):
            assert re.match(f"lazyshard: .*{pattern}", message), message


@pytest.mark.parametrize(
    ("size", "device", "transport"),
    [
        (3, "cpu", "c10d"),
        (3, "cpu", "shm"),
        *(pytest.param(3, "sim", name, marks=pytest.mark.extra) for name in DEVICE_TRANSPORTS),
        *(pytest.param(2, "sim", name, marks=pytest.mark.exhaustive) for name in DEVICE_TRANSPORTS),
    ],
)
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("skips a backward", ["rank 0 is at backward() while rank 2 is at optimizer.step()"]),
        ("clips alone", ["the gradient of 'head.bias'", "same writes"]),
        ("clips differently", ["the gradient of 'head.bias'", "same values"]),
        ("is killed", ["rank 2 exited or was killed"]),
        ("stalls", ["timed out", "rank 2 is in the program's own code", "rank 1 is waiting"]),
    ],
)
def test_a_broken_rule_is_named_on_each_transport(fault, words, size, device, transport):
    survivors = range(size - (fault == "is killed"))
    words = [w.replace("1", str(size - 2)).replace("rank 2", f"rank {size - 1}") for w in words]
    with Ranks(size, device) as ranks:
        for message in ranks.run(misbehave, fault, (), transport=transport, survivors=survivors):
            assert all(word in message for word in ["lazyshard: ", *words]), message


def be_killed_and_leave_a_worker():
    model, processes = lazyshard.shard(Net()), [None, None]
    dist.all_gather_object(processes, os.getpid())
    if dist.get_rank() == 1:
        if os.fork() == 0:  # As a DataLoader's worker that is stuck in its dataset.
            while Path(f"/proc/{processes[0]}").exists():
                time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistError, match="lazyshard: rank 1 exited or was killed"):
        model(placed(PROBE)).sum().backward()


def test_a_forked_worker_does_not_hide_a_death():
    with Ranks(2) as ranks:
        ranks.run(be_killed_and_leave_a_worker, survivors=[0], seconds=20)


def wait_and_be_interrupted(place):
    """Rank 1 comes only once rank 0 has given up."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
    model = lazyshard.shard(Net())
    train(Env(True, ""), model)

    def interrupt_or_dawdle(*_):
        if dist.get_rank() == 0:
            threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        else:
            dist.barrier()

    try:
        h = model.encode(placed(PROBE))
        h.register_hook(interrupt_or_dawdle) if place == "gradients" else interrupt_or_dawdle()
        if place == "read":
            model.head.bias.data.add_(1).sum()
        model.head(h).sum().backward()
    except KeyboardInterrupt:
        dist.barrier()
        return "interrupted"
    except dist.DistError as error:
        return str(error)


@pytest.mark.parametrize(
    ("place", "device"),
    [("fence", "cpu"), ("read", "cpu"), ("gradients", "cpu"), ("gradients", "sim")],
)
def test_ctrl_c_interrupts_a_wait(place, device):
    with Ranks(2, device) as ranks:
        first, second = ranks.run(wait_and_be_interrupted, place, survivors=[0, 1], seconds=30)
    assert first == "interrupted" and "rank 0 was interrupted" in second


@on_ranks(2)
def test_a_slow_rank_and_a_handled_signal_are_no_error():
    model, signals = lazyshard.shard(Net(), timeout=datetime.timedelta(minutes=30)), []
    earlier = signal.signal(signal.SIGINT, lambda *_: signals.append(1))
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    time.sleep(1.5 * dist.get_rank())
    model(placed(PROBE)).sum().backward()
    signal.signal(signal.SIGINT, earlier)
    assert signals == [1] and model.head.bias.grad.tolist() == [len(PROBE)] * 4
