"""Values that differ between ranks give DDP's result."""

import contextlib
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cases.common import PROBE, Net, adam, placed, seeded, train
from checkpoint.common import from_meta
from everywhere import under
from features import options_for
from parity import Env
from ranks import meet_outside_collectives, on_ranks, rank_device
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing import assert_close
from twins import Twins, gradients, weights

import lazyshard

pytestmark = pytest.mark.core


def like(p, odd):
    """On the odd rank, one bit of the last element is another."""
    value = torch.linspace(1, 2, p.numel())
    value[-1] += odd * 2**-22
    return placed(value.view(p.shape))


def step_with(optimizer, **settings):
    optimizer.param_groups[0].update(settings)
    optimizer.step()


def scaled_step(p, odd):
    scaler = torch.amp.GradScaler(rank_device().type, init_scale=4.0 + 4 * odd)
    scaler.scale(placed(torch.ones(())))
    scaler.step(torch.optim.SGD([p], lr=0.1))


def load_state(p, odd):
    optimizer = torch.optim.SGD([p], lr=0.1, momentum=0.9)
    optimizer.state[p]["momentum_buffer"] = like(p, odd)
    optimizer.step()


def assign_gradient(p, odd):
    p.grad = like(p, odd)
    torch.optim.SGD([p], lr=0.1).step()


def edit_summoned(p, odd):
    with lazyshard.summon_full_params(nn.ParameterList([p])):
        p.copy_(like(p, odd))


def fail_on_one_rank(p, odd):
    with contextlib.suppress(RuntimeError) if odd else contextlib.nullcontext():
        torch._foreach_add_([p], [like(p, False).to(torch.complex64 if odd else p.dtype)])


WRITES = {
    "a tensor": lambda p, odd: p.add_(like(p, odd)),
    "a number": lambda p, odd: p.mul_(2 + odd),
    "a keyword": lambda p, odd: p.add_(p.grad, alpha=1 + odd),
    "a list of numbers": lambda p, odd: torch._foreach_mul_([p], [2.0 + odd]),
    "a scalar tensor": lambda p, odd: torch._foreach_mul_([p], placed(torch.tensor(2.0 + odd))),
    "a choice of tensor": lambda p, odd: p.add_(p.detach() if odd else p.grad),
    "a choice of row": lambda p, odd: p[int(odd)].zero_(),
    "a seed": lambda p, odd: (torch.manual_seed(int(odd)), p.normal_()),
    ".data": lambda p, odd: setattr(p, "data", like(p, odd)),
    "other strides": lambda p, odd: setattr(p, "data", like(p, odd).t().contiguous().t()),
    "set_": lambda p, odd: p.set_(like(p, odd)),
    "by way of the gradient": lambda p, odd: p.add_(p.grad.add_(like(p, odd))),
    "a learning rate": lambda p, odd: step_with(torch.optim.Adam([p]), lr=0.1 + odd),
    **{write.__name__: write for write in (load_state, assign_gradient, edit_summoned)},
}


def write_both_ways(features, name, is_odd):
    torch.manual_seed(0)
    twins, seen = Twins(features, Net(depth=1)), []
    for model in twins.plain, twins.sharded:
        with twins.averaging() if model is twins.plain else contextlib.nullcontext():
            model(placed(PROBE)).sum().backward()
            with torch.no_grad():
                WRITES[name](model.head.weight, is_odd)
            after_write = weights(model)
            model(placed(PROBE)).sum().backward()
        seen.append([after_write, weights(model), gradients(model)])
    assert_close(*seen, msg=lambda text: f"{name}: {text}")
    return twins.sharded


@under(
    (3, "cpu", "c10d", ""),
    (2, "cpu", "shm", "specs"),
    (4, "cpu", "c10d", "hybrid"),
    (2, "sim", "c10d", "no_shard"),
    (2, "sim", "c10d", "offload"),
    (2, "sim", "peer", ""),
)
def test_each_rank_keeps_what_it_wrote_until_they_agree_again(features):
    for name in WRITES:
        assert lazyshard.stats(write_both_ways(features, name, False)).private_bytes == 0, name
        model = write_both_ways(features, name, dist.get_rank() == dist.get_world_size() - 1)
        weight = model.head.weight
        assert lazyshard.stats(model).private_bytes in (0, weight.nbytes), name
        weight.data.copy_(like(weight, False))
        model(placed(PROBE)).sum().backward()
        assert lazyshard.stats(model).private_bytes == 0, name
        assert weight.equal(like(weight, False))


@under((3, "cpu", "shm", ""), (4, "cpu", "c10d", "hybrid"), (2, "sim", "peer", ""))
def test_a_rank_writes_alone_while_the_others_do_nothing(features):
    model = Env(True, "", features).wrap(Net())
    bias, before = model.head.bias, weights(model)
    if dist.get_rank() == 0:
        bias.data.add_(1)
    meet_outside_collectives()
    assert_close(weights(model)[-1], before[-1] + (dist.get_rank() == 0))
    assert lazyshard.stats(model).private_bytes == bias.nbytes * (dist.get_rank() == 0)
    with pytest.warns(UserWarning, match="different values of 'head.bias'.* steps it whole"):
        train(Env(True, ""), model, optimizer := adam(model), range(1))
    assert lazyshard.stats(model).private_bytes >= bias.nbytes
    assert lazyshard.is_sharded(optimizer.state[model.head.weight]["exp_avg"])
    dist.broadcast(bias.data, 0)
    assert lazyshard.stats(model).private_bytes == 2 * bias.nbytes
    train(Env(True, ""), model, optimizer, range(1))  # The moments turn out to be the same.
    assert lazyshard.stats(model).private_bytes == 0


@on_ranks(2, ["shm"])
def test_each_model_warns_of_its_first_private_step():
    for model in [lazyshard.shard(Net()) for _ in range(2)]:
        model.head.bias.data.add_(dist.get_rank())
        with pytest.warns(UserWarning, match="steps it whole") as caught:
            train(Env(True, ""), model, adam(model), range(2))
        assert len(caught) == 1


@on_ranks(3)
def test_a_value_that_is_put_back_is_shared_again_without_a_gather():
    model = lazyshard.shard(Net())
    if dist.get_rank() == 1:
        before = model.head.weight.detach().clone()
        model.head.weight.data.zero_()
        model.head.weight.data.copy_(before)
        assert lazyshard.stats(model).private_bytes == before.nbytes
    requests = lazyshard.stats(model).requests
    with lazyshard.collective():
        assert lazyshard.stats(model).private_bytes == 0
    assert lazyshard.stats(model).requests == requests


@on_ranks(3)
def test_loading_on_every_rank_holds_nothing_whole_though_one_is_late():
    model, source = lazyshard.shard(nn.Linear(4096, 4096)), nn.Linear(4096, 4096)
    time.sleep(1.0 * (dist.get_rank() == 2))
    model.load_state_dict(source.state_dict())
    assert lazyshard.stats(model).private_bytes == lazyshard.stats(model).gathers == 0
    assert model.bias.equal(source.bias)


@on_ranks(2, ["shm"])
def test_zeroed_gradients_cost_no_message_and_stay_sharded_when_written():
    model = lazyshard.shard(Net())
    model(PROBE).sum().backward()
    before = lazyshard.stats(model).control_messages
    model.zero_grad(set_to_none=False)
    assert lazyshard.stats(model).control_messages == before
    assert model.head.bias.grad.add_(1).tolist() == [1] * 4
    assert lazyshard.stats(model).private_bytes == 0


@on_ranks(2, ["shm"])
def test_a_loss_without_a_model_does_not_wait_for_a_rank_that_waits_for_it():
    model, x = lazyshard.shard(Net()), torch.ones(2, requires_grad=True)
    if dist.get_rank() == 0:
        x.square().sum().backward()
        dist.send(x.grad, 1)
    else:
        dist.recv(got := torch.zeros(2), 0)
        assert got.tolist() == [2, 2]
    model(PROBE).sum().backward()


@on_ranks(2, ["shm"])
def test_a_backward_from_a_gradient_edge_is_like_one_from_a_tensor():
    def backward(model):
        loss = model(PROBE * (dist.get_rank() + 1)).sum()
        torch.autograd.backward([torch.autograd.graph.get_gradient_edge(loss)], [torch.ones(())])

    twins = Twins()
    if dist.get_rank() == 0:
        backward(Net())
        with lazyshard.no_sync(twins.sharded):
            backward(twins.sharded)
        backward(twins.plain)
    dist.barrier()
    backward(twins.sharded)
    with twins.averaging():
        backward(twins.plain)
    assert_close(gradients(twins.sharded), gradients(twins.plain))


@on_ranks(2, ["shm"])
def test_an_edit_to_the_shard_of_a_private_tensor_is_not_lost():
    model = lazyshard.shard(Net())
    local = lazyshard.local_shard(model.head.bias)
    model.head.bias.data.add_(dist.get_rank())
    meet_outside_collectives()
    local.add_(1)
    with pytest.raises(dist.DistError, match="edited 'head.bias' through a local_shard"):
        model(PROBE).sum().backward()


@on_ranks(2, ["shm"])
def test_stats_count_a_private_gradient_and_its_state():
    model = lazyshard.shard(nn.Linear(4, 4, bias=False))
    optimizer = adam(model)
    with lazyshard.no_sync(model):
        model(torch.full((4,), 1.0 + dist.get_rank())).sum().backward()
    assert lazyshard.stats(model).private_bytes == 64
    optimizer.step()
    assert lazyshard.stats(model).private_bytes == 4 * 64
    assert "Held whole, since the ranks differ: 256 B" in lazyshard.summary(model)


@under((3, "cpu", "shm", ""), (2, "sim", "peer", ""))
def test_one_rank_moves_or_casts_the_model_and_brings_it_back(features):
    model = Env(True, "", features).wrap(Net())
    before = weights(model)
    if dist.get_rank() == 0:
        assert_close(weights(model.to("cpu", torch.float64)), [w.double() for w in before])
        assert not any(map(lazyshard.is_sharded, model.parameters()))
        model.to(rank_device(), torch.float32)
    dist.barrier()
    model(placed(PROBE)).sum().backward()
    assert all(map(lazyshard.is_sharded, model.parameters()))
    assert lazyshard.stats(model).private_bytes == 0
    assert_close(weights(model), before)


class SharedOutMuon(torch.optim.Optimizer):
    """Each rank updates every Nth matrix, and then they exchange the results."""

    def __init__(self, parameters, asynchronous):
        super().__init__(parameters, {})
        self.asynchronous = asynchronous

    @torch.no_grad()
    def step(self):
        matrices, world = self.param_groups[0]["params"], dist.get_world_size()
        for start in range(0, len(matrices), world):
            group, rank = matrices[start : start + world], dist.get_rank()
            if rank < len(group):
                direction = group[rank].grad / group[rank].grad.norm()
                group[rank].sub_(direction @ direction.t() @ direction)
            works = [dist.broadcast(p, i, async_op=self.asynchronous) for i, p in enumerate(group)]
            for work in filter(None, works):
                work.wait()


@under((3, "cpu", "c10d", ""), (2, "cpu", "shm", ""), (3, "sim", "peer", ""))
def test_a_step_in_which_the_ranks_do_different_work(features):
    for make in (
        lambda parameters: ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.1),
        lambda parameters: SharedOutMuon(parameters, asynchronous=False),
        lambda parameters: SharedOutMuon(parameters, asynchronous=True),
    ):
        twins = Twins(features, nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(2))))
        for model in twins.plain, twins.sharded:
            with twins.averaging() if model is twins.plain else contextlib.nullcontext():
                model(placed(torch.arange(4.0) + dist.get_rank())).square().sum().backward()
            make(model.parameters()).step()
        assert lazyshard.stats(twins.sharded).private_bytes == 0
        assert_close(weights(twins.sharded), weights(twins.plain))


@under(
    (3, "cpu", "shm", ""),
    (4, "cpu", "c10d", "hybrid"),
    (2, "sim", "c10d", ""),
    (2, "sim", "peer", ""),
)
def test_a_meta_model_starts_under_any_seeds(features):
    model = from_meta(Net, **options_for(features, Net()))
    torch.manual_seed(dist.get_rank())
    for module in model.modules():
        getattr(module, "reset_parameters", lambda: None)()
    nn.init.trunc_normal_(model.stem.weight, a=-0.5, b=0.5)
    rotation = nn.init.orthogonal_(torch.empty(4, 16), generator=seeded(dist.get_rank()))
    model.head.weight.data.copy_(rotation)
    model.head.bias.data = placed(torch.full((4,), 1.0 + dist.get_rank()))
    head = lazyshard.full_tensor(model.head.weight).cpu()
    assert_close(head @ head.t(), torch.eye(4))
    assert model.head.bias.tolist() == [1] * 4
    train(Env(True, ""), model)
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, weights(model))
    assert_close(everyones[0], everyones[-1], rtol=0, atol=0)


@on_ranks(2, ["shm"])
def test_a_steady_step_sends_no_more_for_clipping_or_a_loss_scale():
    def count_messages(clips, scales):
        model = lazyshard.shard(Net())
        optimizer, scaler = adam(model), torch.amp.GradScaler("cpu", enabled=scales)
        for step in range(3):
            before = lazyshard.stats(model)
            optimizer.zero_grad()
            loss = model(PROBE).sum()
            while step and lazyshard.stats(model).control_messages == before.control_messages:
                time.sleep(0.001)  # The release goes in the background, unless a fence is first.
            scaler.scale(loss).backward()
            if clips:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
        state = [optimizer.state[p]["exp_avg"] for p in model.parameters()]
        assert all(map(lazyshard.is_sharded, [*state, *(p.grad for p in model.parameters())]))
        after = lazyshard.stats(model)
        assert after.requests == before.requests
        return after.control_messages - before.control_messages

    # Four fences, the norms and a release. Then an agreement on overflow, and its reduction.
    with_norms, with_overflow = count_messages(True, False), count_messages(True, True)
    assert (with_norms, with_overflow) == (6, 8)


@on_ranks(2)
def test_values_that_differ_and_are_replaced_unread_are_no_error():
    model, source = lazyshard.shard(Net()), Net()
    model.to_empty(device="cpu")
    model.head.bias.data = torch.full((4,), float(dist.get_rank()))
    model.stem.bias.data.add_(dist.get_rank())
    model.load_state_dict(source.state_dict())
    model(PROBE).sum().backward()
    assert_close(weights(model), weights(source))


@on_ranks(2, ["shm"])
def test_only_a_meta_models_initialization_takes_the_first_ranks_values():
    def initialized():
        model = from_meta(lambda: nn.Linear(2, 1))
        model.reset_parameters()
        return model

    own = torch.full((1, 2), float(dist.get_rank()))
    model = initialized()
    dist.broadcast(model.weight.data.copy_(own), 0)
    assert model.weight.tolist() == [[0, 0]]
    with pytest.raises(RuntimeError, match="own values of 'weight'"):
        dist.all_reduce(model.weight.data.copy_(own))
    model = initialized()
    before = model.weight.detach().clone()
    model.weight.data.add_(own)
    assert model.weight.equal(before + own)
    model = initialized()
    model(own)
    model.weight.data.normal_(generator=seeded(dist.get_rank()))
    assert model.weight.equal(torch.empty(1, 2).normal_(generator=seeded(dist.get_rank())))
    model = initialized()
    if dist.get_rank() == 0:
        model(own)
        model.bias.data.zero_()
    model.weight.data.copy_(own)
    assert model.weight.equal(own) and (model.bias == 0) == (dist.get_rank() == 0)


@on_ranks(2, ["shm"])
def test_a_checkpoint_refuses_private_tensors_by_name():
    model = lazyshard.shard(Net())
    optimizer = adam(model)
    if dist.get_rank() == 1:
        model.head.bias.data.fill_(1)
    with pytest.raises(RuntimeError, match="value of its own of 'head.bias'.* Broadcast"):
        dcp.save(model.state_dict(), checkpoint_id="/dev/null/nowhere")
    with pytest.raises(ValueError, match="different values of 'head.bias'. Broadcast"):
        lazyshard.save("/dev/null/nowhere", model)
    with pytest.raises(RuntimeError, match="value of its own of 'head.bias'"):
        lazyshard.local_shard(model.head.bias)
    with lazyshard.no_sync(model):
        train(Env(True, ""), model, optimizer, range(1))
    model.load_state_dict(Net().state_dict())
    with pytest.raises(ValueError, match="different values of the optimizer's state for '"):
        lazyshard.save("/dev/null/nowhere", model, optimizer)
