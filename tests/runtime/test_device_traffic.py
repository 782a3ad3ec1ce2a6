"""What a device's transports cost: nothing through the host, and no wait for the device."""

import itertools
import math
import statistics
import time

import pytest
import sim
import torch
import torch.distributed as dist
from cases.common import placed
from features import options_for
from ranks import DEVICE_TRANSPORTS, Ranks, on_ranks, rank_device, run_body
from torch import nn

import lazyshard
from lazyshard import _native
from lazyshard.check._gpt import GPT, loss_of
from runtime.test_traffic import cost

pytestmark = pytest.mark.simulated


def on_devices(body):
    @pytest.mark.parametrize("size", [pytest.param(2, marks=pytest.mark.extra), 3])
    @pytest.mark.parametrize("transport", DEVICE_TRANSPORTS)
    def test(world, size, transport):
        world(size, "sim").run(run_body, body.__module__, body.__name__, transport=transport)

    test.body = body
    return test


class Training:
    def __init__(self, features=(), **options):
        model = placed(GPT(layers=6, width=32, vocab=50, context=8))
        self.model = lazyshard.shard(model, **options_for(features, model), **options)
        self.optimizer = torch.optim.AdamW(model.parameters())
        self.ids = placed(torch.randint(50, (2, 8)))

    def loss(self):
        return loss_of(self.model(self.ids).float(), self.ids)

    def step(self):
        self.loss().backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def settle(self):
        for _ in range(3):
            self.step()
        return self

    def costs(self, action):
        """lazyshard's figures, and the device's."""
        before = sim.counts()
        return cost(self.model, action), sim.counts() - before

    def assert_on_the_device(self, action):
        figures, counts = self.costs(action)
        assert figures.gathers == figures.planned_gathers > 0 == figures.requests
        assert counts["bytes_through_host"] == 0


@on_devices
def test_ranks_that_agree_send_no_weight_through_the_host():
    before = sim.counts()
    plain = placed(GPT(layers=6, width=32, vocab=50, context=8))
    uploaded = (sim.counts() - before)["bytes_through_host"]
    lazyshard.shard(placed(nn.Linear(2, 2)))  # The first opens the transport.
    before = sim.counts()
    lazyshard.shard(plain)
    assert (sim.counts() - before)["bytes_through_host"] == 0 < uploaded

    training = Training()
    training.assert_on_the_device(training.step)
    with torch.no_grad():
        for _ in range(3):
            training.assert_on_the_device(training.loss)

        def generate():
            ids = training.ids[:, :1]
            for _ in range(5):
                ids = torch.cat([ids, training.model(ids)[:, -1:].argmax(-1)], 1)

        training.assert_on_the_device(generate)
    matrices = [p for p in training.model.parameters() if p.dim() == 2]
    muon = torch.optim.Muon(matrices)
    for _ in range(2):
        training.loss().backward()
        training.assert_on_the_device(muon.step)


def assert_steady(features=()):
    training = Training(features).settle()
    units = len(_native.units_of(list(training.model.parameters()))[0])
    steps = [training.costs(training.step) for _ in range(7)]
    for name in "host_syncs", "bytes_through_host", "connections":
        assert sum(counts[name] for _, counts in steps) == 0, name
    # Old gradients go when a vote ends. The first time that is late, the allocator needs more.
    assert statistics.median(counts["allocator_misses"] for _, counts in steps) == 0
    figures, counts = steps[-1]
    # What the forward leaves in the window serves the backward, and an embedding is not read there.
    assert 2 * units - 5 <= figures.gathers == figures.planned_gathers < 2 * units
    return figures, counts


@on_devices
def test_a_steady_step_with_clipping_never_waits_for_the_device():
    assert_steady()
    assert_steady(["bfloat16"])


@on_ranks(4, DEVICE_TRANSPORTS, "sim")
def test_nor_does_one_on_a_mesh():
    assert_steady(["hybrid"])


@on_ranks(3, ["peer"], "sim")
def test_peer_makes_no_collective():
    assert assert_steady()[1]["collectives"] == 0


@on_ranks(3, ["c10d"], "sim")
def test_a_unit_takes_one_collective_on_either_nccl_backend_and_none_is_a_first():
    for backend in sim.BACKEND, sim.NCCL2_BACKEND:
        training = Training(group=dist.new_group(backend=f"cpu:gloo,sim:{backend}"))
        assert training.costs(training.settle)[1]["connections"] == 0
        figures, counts = training.costs(training.step)
        assert counts["collectives"] == figures.gathers + figures.reductions + 1  # And the norms.


@on_devices
def test_a_rank_that_is_five_seconds_late_stays_on_the_fast_path():
    training = Training().settle()

    def come_late():
        time.sleep(5 if dist.get_rank() == 1 else 0)
        training.step()

    training.assert_on_the_device(come_late)


@on_devices
def test_one_ranks_extra_read_costs_the_others_nothing():
    training = Training().settle()
    weight = training.model.blocks[3].norm1.weight.detach()
    for reader, read in itertools.product((0, 1), (torch.norm, torch.sum)):

        def step(reader=reader, read=read):
            if dist.get_rank() == reader:
                read(weight)
            training.step()

        assert cost(training.model, step).requests <= (4 if dist.get_rank() == reader else 0)


@on_ranks(3, ["c10d"], "sim")
def test_a_collective_of_some_ranks_parts_them_only_until_one_of_all():
    training, pair, x = Training(), dist.new_group([0, 1]), placed(torch.ones(1))
    if dist.get_rank() < 2:
        dist.all_reduce(x, group=pair)
    dist.all_reduce(x)
    training.assert_on_the_device(training.loss)


@on_ranks(3, DEVICE_TRANSPORTS, "sim")
def test_norms_of_any_order_and_after_a_write_stay_on_the_device():
    training = Training()
    training.loss().backward()
    grads = [p.grad for p in training.model.parameters()]
    for order in 2, 1, 0, math.inf, -math.inf:
        torch._foreach_mul_(grads, 0.5)
        expected = torch._foreach_norm([lazyshard.full_tensor(g) for g in grads], order)
        dist.barrier()
        before = sim.counts(), lazyshard.stats(training.model).requests
        actual = torch._foreach_norm(grads, order)
        assert (sim.counts() - before[0])["bytes_through_host"] == 0
        assert lazyshard.stats(training.model).requests == before[1]
        torch.testing.assert_close(actual, expected)
        with lazyshard.collective():
            torch.testing.assert_close(torch._foreach_norm(grads, order), expected)


def average_a_whole_parameter(features):
    model = placed(nn.ModuleList([nn.Embedding(3001, 101, sparse=True), nn.Linear(1, 1)]))
    lazyshard.shard(model, **options_for(features, model))
    weight, x = model[0].weight, placed(torch.arange(3001 * 101.0).view(3001, 101))
    assert not lazyshard.is_sharded(weight)
    loss = (weight * x * dist.get_rank()).sum() if dist.get_rank() else model[1].bias.sum()
    before = sim.counts()
    loss.backward()
    assert (sim.counts() - before)["bytes_through_host"] == 0
    torch.testing.assert_close(weight.grad, x * (dist.get_world_size() - 1) / 2)


@pytest.mark.parametrize(("size", "features"), [(3, ()), (4, ("hybrid",))])
@pytest.mark.parametrize("transport", DEVICE_TRANSPORTS)
def test_a_whole_parameters_dense_gradient_stays_on_the_device(world, size, features, transport):
    world(size, "sim").run(average_a_whole_parameter, features, transport=transport)


def count_messages():
    """A rank that has to wait says so, and with more ranks than cores most do."""
    training = Training().settle()
    steps = [cost(training.model, training.step) for _ in range(3)]
    assert rank_device().type == "sim" and all(step.requests == 0 for step in steps)
    return min(step.control_messages for step in steps), steps[0].gathers + steps[0].reductions


@pytest.mark.parametrize(
    "size", [2, 5, *(pytest.param(n, marks=pytest.mark.extra) for n in (8, 16))]
)
def test_control_messages_do_not_grow_with_the_ranks(size):
    """Each is a pass over a binary tree, in which a rank has at most three neighbours."""
    fixed = 6  # Four fences, the order of the gradients, and the vote to free old ones.
    with Ranks(size, "sim") as ranks:
        for messages, _ in ranks.run(count_messages, transport="peer", seconds=240):
            assert 0 < messages <= 3 * fixed
        for messages, transfers in ranks.run(count_messages, transport="c10d", seconds=240):
            assert transfers < messages <= 3 * (fixed + 2 * (transfers + 1))
