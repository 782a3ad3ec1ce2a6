"""When something breaks, every rank says what; and what can be survived leaves nothing behind."""

import contextlib
import datetime
import gc
import os
import random
import re
import resource
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, adam, batch, mse, placed, probe, sgd, train
from everywhere import under
from features import grid, options_for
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


def wait_and_be_interrupted(place):
    """Rank 1 comes only once rank 0 has given up."""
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


@on_ranks(2)
def test_a_real_lack_of_memory_can_be_survived():
    model = nn.Embedding(5000, 5000)  # More than any free block of the heap.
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
    if dist.get_rank() == 1:
        dist.barrier()
    first.add_(1)
    if dist.get_rank() == 0:
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(first.sum)
            time.sleep(0.2)
            assert second.sum() == 4 and not waiting.done()
            dist.barrier()
            assert waiting.result() == 8


@on_ranks(2, ["c10d"])
def test_a_stale_pointer_reads_poison():
    weight = lazyshard.shard(nn.Linear(4, 4)).weight.detach()
    blocks = [torch.empty(16) for _ in range(64)]  # So that the heap does not shrink past it.
    with lazyshard.gathered(weight):
        stale = torch.from_dlpack(weight)
        assert stale.isfinite().all()
    assert stale[2:].view(torch.int32).eq(-1).all() and blocks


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


def train_beside_strangers():
    before = listening_ports()
    twins = Twins()
    ((address, port),) = listening_ports() - before
    assert {address} == {known for known, _ in before} == {"0100007F"}  # Where the job listens.
    with contextlib.ExitStack() as connections:
        for greeting in (
            b"",
            b"GET / HTTP/1.0\r\n\r\n",
            bytes(4096),
            random.Random(0).randbytes(4096),
        ):
            stranger = connections.enter_context(socket.create_connection(("127.0.0.1", port)))
            stranger.sendall(greeting)
        socket.create_connection(("127.0.0.1", port)).close()
        with twins.averaging():
            expected = train(twins.env, twins.plain)
        assert_close(train(twins.env, twins.sharded), expected, rtol=1e-5, atol=1e-6)
        stranger.setblocking(False)
        with contextlib.suppress(BlockingIOError, ConnectionError):
            assert stranger.recv(1) == b""


def test_a_stranger_on_the_side_channels_port_gets_nothing_and_harms_nothing():
    with Ranks(2) as ranks:
        ranks.run(train_beside_strangers)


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
