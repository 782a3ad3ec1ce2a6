"""Other threads and signal handlers see right values, and nothing waits for ever."""

import contextlib
import copy
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, placed, sgd, train
from everywhere import under
from launch import start_ranks
from parity import Env
from ranks import Ranks, on_ranks
from torch import nn
from torch.testing import assert_close
from twins import weights

import lazyshard


def in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@contextlib.contextmanager
def handling(handler):
    earlier = signal.signal(signal.SIGUSR1, lambda *_: handler())
    try:
        yield lambda *_: os.kill(os.getpid(), signal.SIGUSR1)
    finally:
        assert signal.signal(signal.SIGUSR1, earlier).__name__ == "<lambda>"


@under(
    (3, "cpu", "c10d", ""), (3, "cpu", "shm", ""), (3, "sim", "c10d", ""), (3, "sim", "peer", "")
)
def test_a_thread_reads_whole_steps_while_the_job_trains(_):
    model, done = lazyshard.shard(placed(nn.Linear(50, 50, bias=False))), threading.Event()
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=1e-30)
    model.weight.data.zero_()
    seen, steps, has_seen_enough = [], 0, torch.tensor(False)

    def watch():
        while dist.get_rank() == 0 and not done.wait(0.001):
            seen.append(lazyshard.full_tensor(model.weight).unique().item())
            seen.append(round(model.weight.detach().norm().item() / 50, 2))

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            while not has_seen_enough and steps < 600:  # The thread may be slow to get a core.
                for _ in range(60):
                    optimizer.zero_grad()
                    model(placed(-torch.ones(50))).sum().backward()
                    optimizer.step()
                steps += 60
                dist.broadcast(has_seen_enough.fill_(len(set(seen)) > 3), 0)
        finally:
            done.set()
    watcher.result()
    assert seen == sorted(seen) and (len(set(seen)) > 3 or dist.get_rank() > 0)
    assert model.weight.unique().item() == steps


@on_ranks(2)
def test_a_read_that_keeps_the_gil_waits_for_a_fence():
    model = lazyshard.shard(nn.Linear(4, 4))
    number = model.bias.detach()[3]
    expected, loss = number.item(), model(torch.ones(4)).sum()

    def fill():
        time.sleep(0.1)
        return torch.full((1,), number)  # torch's argument parser calls item().

    with ThreadPoolExecutor(1) as pool:
        filled = pool.submit(fill)
        time.sleep(0.5 * dist.get_rank())
        loss.backward()
    assert filled.result() == expected


@on_ranks(2, ["c10d"])
def test_a_scope_may_wait_for_a_thread_that_reads():
    tensor = lazyshard.shard_tensor(torch.ones(4))
    with lazyshard.collective():
        tensor.mul_(2)
        assert in_a_thread(tensor.sum) == 8


@on_ranks(2)
def test_only_the_forward_and_the_backward_see_casts():
    model, copies = Net(), []
    expected = copy.deepcopy(model.state_dict())
    lazyshard.shard(model, mixed_precision=lazyshard.MixedPrecision(torch.bfloat16))

    def look():
        state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
        copies.extend([state, copy.deepcopy(model).state_dict()])
        assert model.head.weight.dtype == torch.float32

    with handling(look) as send_signal:

        def let_others_look(*_):
            assert model.head.weight.dtype == torch.bfloat16
            in_a_thread(look)
            send_signal()

        model.blocks[0].register_forward_hook(let_others_look)
        output = model(PROBE)
        output.register_hook(let_others_look)
        output.sum().backward()
    assert_close(copies, [expected] * 8, rtol=0, atol=0)


@on_ranks(2)
def test_a_handler_reads_while_its_rank_waits_and_may_not_write():
    model, copies = lazyshard.shard(Net()), []
    train(Env(True, ""), model)
    expected = weights(model)

    def save():
        copies.append([p.clone() for p in model.parameters()])
        with pytest.raises(RuntimeError, match="a signal handler on rank 0.*set a flag"):
            model.head.bias.data.zero_()

    with handling(save) as send_signal:
        loss = model(PROBE).sum()
        if dist.get_rank() == 0:
            threading.Timer(0.5, send_signal).start()
        time.sleep(1.5 * dist.get_rank())
        loss.backward()
    assert_close(copies, [expected] * (dist.get_rank() == 0))
    train(Env(True, ""), model)


@on_ranks(2)
def test_a_handler_waits_for_the_end_of_a_step():
    model, copies = lazyshard.shard(Net()), []

    class Interrupted(torch.optim.SGD):
        def step(self):
            model.stem.bias.data.add_(1)
            if dist.get_rank() == 0:
                send_signal()
                time.sleep(0.1)
            model.stem.bias.data.add_(1)

    with handling(lambda: copies.append(weights(model))) as send_signal:
        Interrupted(model.parameters()).step()
    assert_close(copies, [weights(model)] * (dist.get_rank() == 0))


@pytest.mark.parametrize("call", ["loss.backward()", "optimizer.step()"])
def test_weights_can_be_saved_after_ctrl_c(call):
    source = f"""
import signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
model = lazyshard.shard(torch.nn.Linear(5, 5), transport="c10d")
model.weight.data.fill_(2)
optimizer = torch.optim.SGD(model.parameters())
try:
    loss = model.bias.sum()
    dist.barrier()
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
    time.sleep(60 * rank)
    {call}
except KeyboardInterrupt:
    if rank == 0:
        time.sleep(1)
        print("saved", model.weight.sum().item())
"""
    (_, saver), (_, other) = start_ranks(2, source)
    assert "saved 50.0" in saver, saver + other


def take_a_pointer_beside_a_backward():
    model, taken = lazyshard.shard(Net()), threading.Event()

    class Launcher(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            weight.data_ptr()
            taken.set()
            time.sleep(0.5)  # The main thread reaches its fence, and this one then unpins.
            return torch.ones(())

    loss = model(PROBE).sum()
    with ThreadPoolExecutor(1) as pool:
        launch = pool.submit(Launcher.apply, model.head.weight)
        taken.wait()
        time.sleep(1.5 * dist.get_rank())
        loss.backward()
    return launch.result().item(), lazyshard.stats(model).gathered_bytes


def test_a_thread_that_drops_a_pin_does_not_deadlock_a_fence():
    with Ranks(2) as ranks:
        assert (
            ranks.run(take_a_pointer_beside_a_backward, transport="shm", seconds=20) == [(1, 0)] * 2
        )


@on_ranks(2)
def test_a_tensor_that_another_thread_is_reading_still_follows_writes():
    model, started, finish = lazyshard.shard(Net()), threading.Event(), threading.Event()
    weight, library = model.head.weight.detach(), torch.library.Library("slow", "DEF")
    library.define("read(Tensor t) -> Tensor")
    library.impl("read", lambda t: (started.set(), finish.wait(), torch.ones(()))[2], "CPU")
    expected = weight.clone()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.ops.slow.read, weight)
        try:
            started.wait()
            weight.add_(1)
            assert_close(weight.clone(), expected + 1)
            with lazyshard.gathered(weight):
                raw = torch.from_dlpack(weight)
                weight.add_(1)
                assert_close([weight.clone(), raw], [expected + 2] * 2)
                model(PROBE).sum().backward()
                sgd(model).step()
                assert_close(raw, lazyshard.full_tensor(weight))
        finally:
            finish.set()
    library._destroy()
