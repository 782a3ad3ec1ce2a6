"""When something breaks, every rank says what; and what can be survived leaves nothing behind."""

import contextlib
import datetime
import os
import re
import resource
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, adam, placed, sgd, train
from everywhere import under
from features import options_for
from parity import Env
from ranks import Ranks, on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from twins import Twins, weights

import lazyshard


def misbehave(fault, features):
    """The last rank does. The others never meet it directly on the tree, or in both directions."""
    model = Net()
    timeout = datetime.timedelta(seconds=2 if fault == "is stopped" else 60)
    lazyshard.shard(model, timeout=timeout, **options_for(features, model))
    optimizer, odd = adam(model), dist.get_rank() == dist.get_world_size() - 1
    train(Env(True, ""), model, optimizer)
    dist.barrier()
    try:
        if odd and fault in ("is killed", "is stopped", "is killed while its neighbour is busy"):
            os.kill(os.getpid(), signal.SIGSTOP if fault == "is stopped" else signal.SIGKILL)
        if fault == "is killed while its neighbour is busy" and dist.get_rank() == 1:
            time.sleep(100)
        if odd and fault == "is killed in backward":
            model.stem.bias.register_hook(lambda _: os.kill(os.getpid(), signal.SIGKILL))
        if fault == "writes alone" and odd:
            model.head.bias.data.zero_()
        with (
            lazyshard.no_sync(model)
            if odd and fault == "does not sync"
            else contextlib.nullcontext()
        ):
            for _ in range(1 + (odd and fault == "makes an extra backward")):
                model(PROBE).sum().backward()
        for _ in range({"skips a step": 1 - odd, "makes an extra step": 1 + odd}.get(fault, 1)):
            optimizer.step()
        model(PROBE).sum().backward()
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
            "writes alone",
            "c10d",
            ("no_shard",),
            "rank 3 made aten::zero_ on 'head.bias'.*same writes",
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


def be_killed_and_leave_a_worker():
    model, processes = lazyshard.shard(Net()), [None, None]
    dist.all_gather_object(processes, os.getpid())
    if dist.get_rank() == 1:
        if os.fork() == 0:  # As a DataLoader's worker that is stuck in its dataset.
            while Path(f"/proc/{processes[0]}").exists():
                time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(dist.DistError, match="lazyshard: rank 1 exited or was killed"):
        model(PROBE).sum().backward()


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
    model(PROBE).sum().backward()
    signal.signal(signal.SIGINT, earlier)
    assert signals == [1] and model.head.bias.grad.tolist() == [len(PROBE)] * 4


class FailAt(TorchDispatchMode):
    def __init__(self, countdown):
        super().__init__()
        self.countdown = countdown

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.countdown -= 1
        if self.countdown == 0:
            raise torch.OutOfMemoryError("out of memory")
        return op(*args, **(kwargs or {}))


@under((3, "cpu", "c10d", ""), (3, "cpu", "shm", "bfloat16"), (4, "sim", "c10d", "hybrid+offload"))
def test_after_an_exception_at_any_op_the_next_step_is_right(features):
    twins = Twins(features)
    model, env = twins.sharded, twins.env
    optimizer, start = torch.optim.SGD(model.parameters(), lr=0.1), twins.plain.state_dict()
    start = {name: tensor.clone() for name, tensor in start.items()}
    with twins.averaging():
        train(env, twins.plain, torch.optim.SGD(twins.plain.parameters(), lr=0.1), [0])
    with FailAt(-1) as counter:
        train(env, model, optimizer, [0])
    for countdown in range(2, -counter.countdown - 8, 5):
        with pytest.raises(torch.OutOfMemoryError), FailAt(countdown):
            train(env, model, optimizer, [0])
        assert not lazyshard.is_sharded(model.head.weight * 2)
        for p in model.parameters():
            with pytest.raises(RuntimeError, match="is sharded"):
                p.data_ptr()
        assert lazyshard.stats(model).gathered_bytes <= lazyshard.stats(model).window_bytes
        optimizer.zero_grad()
        model.load_state_dict(start)
        train(env, model, optimizer, [0])
        assert_close(weights(model), weights(twins.plain))


@contextlib.contextmanager
def little_memory():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + (24 << 20), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


def run_out_of_memory():
    model = nn.Embedding(5000, 5000)
    row = model.weight[7].detach().clone()
    optimizer, ids = sgd(lazyshard.shard(model)), torch.tensor(7)

    def fails(action):
        with pytest.raises(RuntimeError, match="allocate"), little_memory():
            action()

    fails(lambda: model(ids) + model.weight.clone())
    fails(model(ids).sum().backward)
    model(ids).sum().backward()
    fails(optimizer.step)
    optimizer.step()
    assert_close(model(ids), row - 0.1)


@pytest.mark.parametrize("transport", ["c10d", "shm"])
def test_a_real_lack_of_memory_can_be_survived(transport):
    with Ranks(2) as ranks:  # New ones, whose heaps have no large block to spare.
        ranks.run(run_out_of_memory, transport=transport)
