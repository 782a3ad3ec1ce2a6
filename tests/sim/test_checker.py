"""The device accepts each correct program, and rejects it once its one safeguard is dropped."""

import contextlib
import ctypes
import os
import re
import resource
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from ranks import RankFailure, Ranks

import sim

pytestmark = pytest.mark.simulated


def ones(size=4):
    return torch.ones(size, device="sim")


def side_stream():
    """A new stream, ordered after what the current one holds so far."""
    side = torch.Stream()
    side.wait_stream(torch.accelerator.current_stream())
    return side


def read_after_write(careful):
    x = ones()
    with side_stream() if careful else torch.Stream():
        assert x.sum().item() == 4


def write_after_read(careful):
    x = ones()
    with side_stream() as side:
        doubled = x * 2
    if careful:
        torch.accelerator.current_stream().wait_stream(side)
    x.zero_()
    side.synchronize()
    assert doubled.tolist() == [2] * 4


def order_through_the_host(careful):
    x = ones()
    event = torch.accelerator.current_stream().record_event()
    if careful:
        assert event.query()
    with torch.Stream():
        assert x.sum().item() == 4


def interleaved_columns(careful):
    x = ones(8).view(4, 2)
    with side_stream():
        x[:, 0].add_(1)
    x[:, 1 if careful else 0].add_(2)
    torch.accelerator.synchronize()
    assert x.tolist() == [[2, 3]] * 4


def _free_while_in_use(record):
    x = ones()
    with side_stream() as side:
        doubled = x * 2
    record(x, side)
    del x
    ones()
    side.synchronize()
    assert doubled.tolist() == [2] * 4


def free_while_in_use(careful):
    _free_while_in_use(lambda x, side: careful and x.record_stream(side))


def record_stream_on_a_blob(careful):
    def record(x, side):
        storage = torch._C._construct_storage_from_data_pointer(x.data_ptr(), x.device, x.nbytes)
        (x if careful else x.new_empty(0).set_(storage)).record_stream(side)

    _free_while_in_use(record)


def pointer_kept_past_a_free(careful):
    x = ones()
    storage = torch._C._construct_storage_from_data_pointer(x.data_ptr(), x.device, x.nbytes)
    blob = x.new_empty(0).set_(storage)
    if not careful:
        del x
    assert blob.tolist() == [1] * 4


def pinned_source(careful):
    host = torch.ones(4).pin_memory()
    x = host.to("sim", non_blocking=True)
    if careful:
        torch.accelerator.synchronize()
    host.zero_()
    assert x.tolist() == [1] * 4


def collective_result(careful):
    x = ones()
    work = dist.all_reduce(x, async_op=True)
    if careful:
        work.wait()
    assert x.tolist() == [2] * 4


def collective_waited_for_on_another_stream(careful):
    x = ones()
    dist.all_reduce(x, async_op=True).wait()
    with side_stream() if careful else torch.Stream():
        assert x.tolist() == [2] * 4


def collective_order(careful):
    tensors = [ones(4), ones(6)]
    for x in tensors if careful or dist.get_rank() == 0 else reversed(tensors):
        dist.all_reduce(x)
    torch.accelerator.synchronize()
    assert torch.cat(tensors).tolist() == [2] * 10


def collective_kind(careful):
    x = ones()
    if careful or dist.get_rank() == 0:
        dist.all_reduce(x)
    else:
        dist.broadcast(x, 0)
    assert x.tolist() == [2] * 4


MISTAKES = {
    read_after_write: "stream race",
    write_after_read: "stream race",
    order_through_the_host: "stream race",
    interleaved_columns: "stream race",
    free_while_in_use: "block reused too early",
    record_stream_on_a_blob: "block reused too early",
    pointer_kept_past_a_free: "illegal address",
    pinned_source: "host race",
    collective_result: "stream race",
    collective_waited_for_on_another_stream: "stream race",
    collective_order: "collective mismatch",
    collective_kind: "collective mismatch",
}


def _make_mistake(program):
    with pytest.raises(RuntimeError, match=MISTAKES[program]):
        program(careful=False)
    torch.accelerator.synchronize()
    return sim.take_violations()


@pytest.mark.parametrize("program", MISTAKES)
def test_only_the_careless_program_fails(world, program):
    ranks = world(2, "sim")
    ranks.run(program, True)
    for violations in ranks.run(_make_mistake, program):
        assert violations and all(MISTAKES[program] in message for message in violations)


def _hang(wait):
    """Rank 1 joins the two collectives only once rank 0 has given up."""
    x, y, group = ones(), ones(), dist.new_group()
    message, nothing = "", ones(0)
    if dist.get_rank() == 1:
        dist.barrier()
    dist.all_reduce(x)
    work = dist.all_reduce(y, group=group, async_op=True)
    if dist.get_rank() == 0:
        with sim.patience(0.2), sim.implicit_syncs(), pytest.raises(RuntimeError):
            WAITS[wait](nothing)
        (message,) = sim.take_violations()
        dist.barrier()
    work.wait()
    return message


WAITS = {
    "in a sync": lambda _: torch.accelerator.synchronize(),
    "to load aten::": lambda nothing: nothing.exp(),
    "to allocate memory": lambda nothing: nothing.new_empty(12_345_678),
    "to pin memory": lambda _: torch.empty(1, pin_memory=True),
    "to free memory": lambda _: torch.accelerator.empty_cache(),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_hang_says_what_waits_for_what(world, wait):
    message, _ = world(2, "sim").run(_hang, wait)
    assert re.fullmatch(
        rf"hang: for 0.2 s the host has waited {wait}.* for all_reduce number 1 of '\w+' on stream "
        r"\d+, which is behind all_reduce number \d+ of '0' on stream 0, which waits for other "
        r"ranks\.",
        message,
    )


def _cross_communicators():
    x, y, groups = ones(), ones(), [dist.new_group(), dist.new_group()]
    for tensor, group in list(zip((x, y), groups))[:: 1 - 2 * dist.get_rank()]:
        dist.all_reduce(tensor, group=group, async_op=True)
    with (
        sim.patience(0.5),
        pytest.raises(RuntimeError, match="hang.*all_reduce.*behind all_reduce"),
    ):
        torch.accelerator.synchronize()
    sim.take_violations()


def test_collectives_in_different_orders_hang_even_on_different_communicators():
    with Ranks(2, "sim") as ranks:
        ranks.run(_cross_communicators, survivors=[0, 1])


def _be_first_alone():
    x, y, group = ones(), ones(), dist.new_group()
    if dist.get_rank() == 1:
        time.sleep(100)

    def launch_beside():
        with pytest.raises(RuntimeError):
            dist.all_reduce(y)

    with sim.lazy_connections(), sim.patience(1), pytest.raises(RuntimeError):
        threading.Timer(0.2, launch_beside).start()
        dist.all_reduce(x, group=group)
    return sim.take_violations()


def test_a_first_collective_blocks_the_host_and_no_other_thread_may_launch_meanwhile():
    with Ranks(2, "sim") as ranks:
        ((beside, first),) = ranks.run(_be_first_alone, survivors=[0])
    assert "two threads" in beside and re.match("hang: .* in the first all_reduce", first)


def _work_on_the_service_thread():
    x, y = ones(), ones()

    def serve():
        ctypes.CDLL(None).prctl(15, b"lazyshard-serve")  # PR_SET_NAME
        x.copy_(y)
        for action in x.neg_, lambda: x.new_empty(1), lambda: dist.all_reduce(x):
            with contextlib.suppress(RuntimeError):
                action()

    (thread := threading.Thread(target=serve)).start()
    thread.join()
    return [message.partition(",")[0] for message in sim.take_violations()]


def test_the_service_thread_may_only_copy(world):
    misdeeds = "launched a kernel", "allocated memory", "launched a collective"
    expected = [f"the service thread {misdeed}" for misdeed in misdeeds]
    assert world(2, "sim").run(_work_on_the_service_thread) == [expected] * 2


def _await_a_signal():
    memory = torch.zeros(1 << 20, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="no host has promised"):
        torch.ops.sim.await_signal(memory.data_ptr(), 1)
    x = ones()
    torch.ops.sim.post(memory.data_ptr(), 1)
    with torch.Stream():
        torch.ops.sim.await_signal(memory.data_ptr(), 1)
    return x.tolist(), len(sim.take_violations())


def test_a_stream_may_await_only_what_is_promised(world):
    assert world(2, "sim").run(_await_a_signal) == [([1] * 4, 1)] * 2


def _outlive_a_peer():
    x = ones()
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(x)
    with sim.patience(1), pytest.raises(RuntimeError, match="hang"):
        x.tolist()
    dist.group.WORLD._get_backend(x.device).abort()
    torch.accelerator.synchronize()
    return len(sim.take_violations())


def test_a_collective_with_a_dead_peer_spins_until_it_is_aborted():
    with Ranks(2, "sim") as ranks:
        assert ranks.run(_outlive_a_peer, survivors=[0]) == [1]


def _read_pinned_destination():
    host = ones().to("cpu", non_blocking=True)
    back = host.to("sim", non_blocking=True)  # The stream orders this one, so it sees no poison.
    early = host.clone()
    torch.accelerator.synchronize()
    return early.isnan().all().item(), host.tolist(), back.tolist()


def test_a_pinned_destination_is_poison_until_the_host_synchronizes(world):
    assert world(2, "sim").run(_read_pinned_destination) == [(True, [1] * 4, [1] * 4)] * 2


def _swallow_a_violation():
    with pytest.raises(RuntimeError):
        read_after_write(careful=False)


def test_a_swallowed_violation_fails_the_test():
    with Ranks(1, "sim") as ranks, pytest.raises(RankFailure, match="stream race"):
        ranks.run(_swallow_a_violation)


def _read_on_the_host(log):
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT), 2)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    x = ones()
    ctypes.string_at(x.data_ptr(), 4)


def test_the_host_cannot_read_device_memory(tmp_path):
    with Ranks(1, "sim") as ranks, pytest.raises(RankFailure, match=f"code -{signal.SIGSEGV:d}"):
        ranks.run(_read_on_the_host, tmp_path / "log")
    assert "the host touched device memory" in (tmp_path / "log").read_text()
