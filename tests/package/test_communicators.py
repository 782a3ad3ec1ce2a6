"""What NCCL demands of those who make, use and end its communicators."""

import os
import signal
import time

import pytest
import sim
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, placed
from launch import start_ranks
from ranks import DEVICE_TRANSPORTS, Ranks, accelerator, on_ranks, rank_device
from torch import nn
from torch.testing import assert_close

import lazyshard

pytestmark = pytest.mark.core


def layers():
    """More units than the window holds."""
    return placed(nn.Sequential(*(nn.Linear(600, 600) for _ in range(4))))


@on_ranks(2, ["c10d"], "sim")
def test_a_rank_goes_ahead_while_the_other_waits_for_it_on_the_host():
    torch.manual_seed(0)
    model, x = layers(), placed(torch.ones(600))
    expected = model(x).detach()
    lazyshard.shard(model)
    for _ in range(2):
        model(x).sum().backward()
    if dist.get_rank() == 1:
        dist.all_reduce(torch.ones(1))  # On the host, until rank 0 has ended its forward.
    actual = model(x)
    if dist.get_rank() == 0:
        dist.all_reduce(torch.ones(1))
    actual.sum().backward()
    assert_close(actual, expected)


@pytest.mark.simulated
@on_ranks(2, ["c10d"], "sim")
def test_a_rank_answers_a_read_with_copies_alone_while_its_collective_spins():
    """A kernel or an allocation could wait for that collective, which waits for the reader."""
    plain = nn.Linear(1500, 1500)  # A shard passes through the host in several pieces.
    x, total = placed(torch.randn(1500)), placed(torch.ones(1))
    narrow = lambda: torch.autocast("sim", torch.bfloat16)
    with torch.no_grad():
        with narrow():
            expected = [placed(plain)(x), plain.weight.clone()]
        norm = plain.weight.double().norm(1)
        model = lazyshard.shard(plain)
        with sim.implicit_syncs(), sim.patience(5):
            if dist.get_rank() == 1:
                dist.all_reduce(total)
            dist.barrier()
            if dist.get_rank() == 0:
                with narrow():
                    actual = [model(x), lazyshard.full_tensor(model.weight)]
                assert_close(actual, expected, rtol=0, atol=0)
                assert_close(model.weight.norm(1), norm.float(), rtol=1e-2, atol=0)
                dist.all_reduce(total)
            dist.barrier()
    assert total.item() == 2


def skip_a_backward_on_nccl2():
    group = dist.new_group(backend=f"cpu:gloo,sim:{sim.NCCL2_BACKEND}")
    loss = lazyshard.shard(placed(Net()), group=group)(placed(PROBE)).sum()
    if dist.get_rank() == 1:
        dist.all_reduce(loss.detach(), group=group)
        time.sleep(100)
    with pytest.raises(dist.DistError, match=r"rank 0 is at backward\(\) while rank 1 waits"):
        loss.backward()


@pytest.mark.simulated
def test_a_skipped_backward_is_found_though_the_collectives_future_ends_at_once():
    with Ranks(2, "sim") as ranks:
        ranks.run(skip_a_backward_on_nccl2, survivors=[0], seconds=30)


def lose_a_rank(place, options):
    model, x = lazyshard.shard(layers(), **options), placed(torch.ones(600))
    for _ in range(2):
        model(x).sum().backward()

    def die(*_):
        if dist.get_rank() == 1:
            time.sleep(0.3)  # Until rank 0 has launched a collective.
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(dist.DistError, match="rank 1 exited or was killed"):
        if place == "forward":
            die()
        hidden = model[:3](x)
        hidden.register_hook(die)
        model[3](hidden).sum().backward()
    torch.accelerator.synchronize()
    assert rank_device().type != "sim" or not sim.take_violations()


@pytest.mark.parametrize(
    ("place", "options"),
    [("forward", {}), ("backward", {}), ("backward", {"strategy": "no_shard"})],
)
@pytest.mark.parametrize("transport", DEVICE_TRANSPORTS)
def test_the_device_is_usable_after_the_loss_of_a_rank(place, options, transport):
    with Ranks(2, "sim") as ranks:
        ranks.run(lose_a_rank, place, options, transport=transport, survivors=[0])


def read_after_a_broken_rule():
    torch.manual_seed(0)
    model, x = layers(), placed(torch.ones(600))
    expected = [p.detach().cpu() for p in model.parameters()]
    optimizer = torch.optim.SGD(lazyshard.shard(model).parameters(), lr=0.1)
    for _ in range(2):
        model(x).sum().backward()
    with pytest.raises(dist.DistError, match="backward"):
        optimizer.step() if dist.get_rank() == 1 else model(x).sum().backward()
    time.sleep(1.5)  # Longer than a communicator may stay busy in a job that has stopped.
    torch.accelerator.synchronize()
    assert_close([p.detach().cpu() for p in model.parameters()], expected, rtol=0, atol=0)
    dist.barrier()


@pytest.mark.parametrize("transport", DEVICE_TRANSPORTS)
def test_the_weights_can_be_read_after_a_broken_rule(transport):
    with Ranks(2, "sim") as ranks:
        ranks.run(read_after_a_broken_rule, transport=transport)


@pytest.mark.parametrize(("ending", "status"), [("", 0), ("sys.exit(3)", 3)])
@pytest.mark.parametrize("transport", DEVICE_TRANSPORTS)
def test_the_communicators_end_with_the_program(ending, status, transport):
    source = f"""
model = lazyshard.shard(torch.nn.Linear(2, 1), device=device, transport={transport!r})
model(torch.ones(2)).backward()
dist.barrier()
{ending}
"""
    for code, output in start_ranks(2, source, accelerator()):
        assert code == status and "sim:" not in output, output


def test_a_low_limit_on_file_descriptors_is_raised():
    """Each rank has a connection to each other, and 1,024 is the usual soft limit."""
    source = """
import resource
resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
model = torch.nn.Linear(2, 1)
lazyshard.shard(torch.nn.Linear(2, 1), group=dist.new_group([rank], use_local_synchronization=True))
spare = [os.dup(0)]
while spare[-1] < 62:
    spare.append(os.dup(0))
lazyshard.shard(model)(torch.ones(2) * rank).backward()
print(model.weight.grad.tolist())
"""
    assert start_ranks(3, source) == [(0, "[[1.0, 1.0]]\n")] * 3
