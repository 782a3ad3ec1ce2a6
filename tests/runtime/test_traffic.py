"""What is stored, what is gathered, and on which lane."""

import dataclasses
import time

import torch
import torch.distributed as dist
from ranks import TRANSPORTS, on_ranks
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazyshard
from lazyshard.check._gpt import GPT, loss_of


def build(**options):
    return lazyshard.shard(GPT(layers=8, width=32, vocab=50, context=8), **options)


def loss(model):
    return loss_of(model(ids := torch.randint(50, (2, 8))), ids)


def step(model, optimizer, micro_batches=1):
    for _ in range(micro_batches):
        loss(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()
    optimizer.zero_grad()


def cost(model, action):
    before = dataclasses.asdict(lazyshard.stats(model))
    action()
    after = dataclasses.asdict(lazyshard.stats(model))
    return lazyshard.Stats(**{name: after[name] - before[name] for name in after})


def total_bytes(model):
    return sum(p.nbytes for p in model.parameters())


def assert_steady(model, micro_batches=1):
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    for _ in range(3):
        step(model, optimizer, micro_batches)
    steady = cost(model, lambda: [step(model, optimizer, micro_batches) for _ in range(3)])
    assert steady.gathers == steady.planned_gathers > 0 and steady.reductions > 0
    assert steady.requests == 0
    stats = lazyshard.stats(model)
    assert 0 < stats.peak_gathered_bytes <= stats.window_bytes < total_bytes(model) / 3


@on_ranks(3, TRANSPORTS)
def test_a_steady_step_stays_on_the_plan_and_in_the_window():
    assert_steady(build())
    assert_steady(build(), micro_batches=2)
    assert_steady(build(max_gathered_bytes=40_000))
    for reentrant in True, False:
        model = build()
        model.call_block = lambda block, x, reentrant=reentrant: checkpoint(
            block, x, use_reentrant=reentrant
        )
        assert_steady(model)
    model = build()
    model.head.weight = model.tokens.weight
    model.blocks.requires_grad_(False)
    assert_steady(model)


@on_ranks(3, ["c10d"])
def test_a_step_starts_the_next_forwards_gathers_and_only_the_last_of_several_does():
    costs = []
    for count in 1, 3:
        model = build()
        parameters = list(model.parameters())
        optimizers = [torch.optim.SGD(parameters[first::count]) for first in range(count)]

        def train(model=model, optimizers=optimizers):
            loss(model).backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()

        costs.append([cost(model, train) for _ in range(6)][-1])
    assert costs[0].gathers == costs[0].prefetched_gathers == costs[0].planned_gathers > 0
    assert costs[1].gathers == costs[1].prefetched_gathers == costs[0].gathers


@on_ranks(3, ["c10d"])
def test_what_a_step_has_prefetched_gives_way_to_whatever_comes_next():
    def scale(model):
        for parameter in model.parameters():
            parameter.detach().mul_(0.5)

    def scale_by_rank(model):
        model.tokens.weight.detach().mul_(1 + dist.get_rank())

    def read_alone(model):
        return dist.get_rank() == 1 and model.head.weight.sum().item()

    def drop_another(_):
        other = build()
        optimizer = torch.optim.SGD(other.parameters())
        for _ in range(3):
            step(other, optimizer)

    for between in scale, scale_by_rank, read_alone, drop_another:
        losses = []
        for wrap in nn.parallel.DistributedDataParallel, lazyshard.shard:
            torch.manual_seed(0)
            model = GPT(layers=8, width=32, vocab=50, context=8)
            wrapped, optimizer = wrap(model), torch.optim.SGD(model.parameters(), lr=0.1)
            ids = torch.arange(16).view(2, 8) + dist.get_rank()
            for index in range(7):
                losses.append(loss_of(wrapped(ids), ids))
                losses[-1].backward()
                optimizer.step()
                optimizer.zero_grad()
                if index in (3, 4):
                    between(model)
        torch.testing.assert_close(losses[7:], losses[:7])


@on_ranks(2, ["c10d"])
def test_a_forward_sees_what_the_ranks_have_done_to_their_shards_since_the_step():
    model = build()
    optimizer, ids = torch.optim.SGD(model.parameters()), torch.arange(50)[-8:][None]
    seen = []
    model.tokens.register_forward_hook(lambda _, __, rows: seen.append(rows.detach().unique()))
    for index in range(7):
        loss_of(model(ids), ids).backward()
        optimizer.step()
        if index >= 3:  # Rank 0's bytes stay as they are, and rank 1 has the last rows.
            lazyshard.local_shard(model.tokens.weight).data[: 800 * dist.get_rank()] = index
    assert [rows.tolist() for rows in seen[4:]] == [[3], [4], [5]]


@on_ranks(2, ["c10d"])
def test_the_last_reductions_travel_during_the_fence():
    model = build()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        loss(model).backward()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    names = [event.name for event in events]
    after = names[names.index("lazyshard::fence at the end of backward()") :]
    assert any(name.startswith("lazyshard::wait for gradients") for name in after)


@on_ranks(2, ["c10d"])
def test_a_late_rank_stays_on_the_plan():
    model = build()
    model.register_forward_pre_hook(lambda *_: time.sleep(0.1 * dist.get_rank()))
    assert_steady(model)


@on_ranks(2, TRANSPORTS)
def test_the_plan_survives_an_evaluation_on_one_rank():
    model = build()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        step(model, optimizer)
    with torch.no_grad():
        for _ in range(3 * dist.get_rank()):
            loss(model)
    dist.barrier()
    step(model, optimizer)
    assert cost(model, lambda: step(model, optimizer)).requests == 0


@on_ranks(3)
def test_optimizers_and_clipping_gather_nothing_and_keep_their_state_sharded():
    for make in torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW:
        for form in {"foreach": False}, {"foreach": True}, {"fused": True}:
            model = build()
            optimizer = make(
                model.parameters(), **form, **({"momentum": 0.9} if make is torch.optim.SGD else {})
            )
            loss(model).backward()
            before = lazyshard.stats(model).gathers
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            assert lazyshard.stats(model).gathers == before
            for p in model.parameters():
                state = [t for t in optimizer.state[p].values() if t.shape == p.shape]
                assert state
                for tensor in p, p.grad, *state:
                    assert lazyshard.local_shard(tensor).numel() <= -(-p.numel() // 3)


@on_ranks(2, ["c10d"])
def test_backward_gathers_again_except_what_is_still_in_the_window():
    model = build()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(2):
        step(model, optimizer)
    losses = []
    forward = cost(model, lambda: losses.append(loss(model))).gathers
    backward = cost(model, losses[0].backward).gathers
    assert forward >= 8 and forward - 3 <= backward < forward


@on_ranks(2, ["c10d"])
def test_with_room_repeated_forwards_gather_each_unit_once():
    model = build(max_gathered_bytes=1 << 30)
    with torch.no_grad():
        assert cost(model, lambda: loss(model)).gathers > 0
        assert cost(model, lambda: [loss(model) for _ in range(3)]).gathers == 0


@on_ranks(2, ["c10d"])
def test_reads_over_lists_stay_in_the_window():
    model = build()
    parameters = [p.detach() for p in model.parameters()]
    torch._foreach_lerp_([torch.zeros_like(p) for p in parameters], parameters, 0.5)
    nn.utils.parameters_to_vector(parameters)
    assert 0 < lazyshard.stats(model).peak_gathered_bytes <= lazyshard.stats(model).window_bytes


@on_ranks(2)
def test_post_accumulate_hooks_see_the_averaged_gradient():
    model, seen = lazyshard.shard(nn.Linear(2, 1, bias=False)), []
    model.weight.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.tolist()))
    model(torch.full((2,), dist.get_rank() + 1.0)).sum().backward()
    assert seen == [[[1.5, 1.5]]]


@on_ranks(2)
def test_ignored_parameters_are_left_alone():
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1))
    model[1].running_mean.fill_(dist.get_rank() + 1)
    own = model[0].weight.clone()
    lazyshard.shard(model, ignore=[model[0], model[2].bias])
    assert model[1].running_mean.tolist() == [1, 1]
    (model(torch.randn(4, 2)).sum() * (dist.get_rank() + 1)).backward()
    assert [lazyshard.is_sharded(p) for p in model.parameters()] == [
        False,
        False,
        True,
        True,
        True,
        False,
    ]
    assert model[0].weight.equal(own) and model[2].bias.grad.item() == 4 * (dist.get_rank() + 1)


@on_ranks(4)
def test_subgroups_and_meshes_average_apart():
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))
    rank = dist.get_rank()
    inner = lazyshard.shard(nn.Linear(1, 1), group=mesh["inner"])
    outer = lazyshard.shard(nn.Linear(1, 1), group=mesh.get_group("outer"))
    x = torch.tensor([float(rank)])
    (inner(x) + outer(x)).backward()
    assert inner.weight.grad.item() == rank // 2 * 2 + 0.5
    assert outer.weight.grad.item() == rank % 2 + 1


@on_ranks(2, ["c10d", "_backend"])
def test_autocast_halves_the_traffic():
    received = []
    for enabled in False, True:
        model = lazyshard.shard(nn.Sequential(*(nn.Linear(64, 64) for _ in range(12))))
        optimizer = torch.optim.SGD(model.parameters())

        def train(model=model, optimizer=optimizer, enabled=enabled):
            with torch.autocast("cpu", enabled=enabled):
                output = model(torch.ones(64))
            output.sum().backward()
            optimizer.step()

        steady = [cost(model, train) for _ in range(3)][-1]
        assert steady.requests == 0
        received.append(steady.received_bytes)
    assert received[0] == 2 * received[1] > 0


@on_ranks(2)
def test_autocast_saves_no_whole_copy_of_a_weight():
    def has_data(tensor):
        try:
            return tensor.data_ptr() != 0
        except RuntimeError:
            return False

    model, saved = lazyshard.shard(nn.Sequential(*(nn.Linear(64, 64) for _ in range(4)))), []
    with (
        torch.autocast("cpu"),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        model(torch.ones(2, 64))
    weights = [t for t in saved if t.shape == (64, 64)]
    assert len(weights) == 3 and all(t.dtype == torch.bfloat16 and not has_data(t) for t in weights)


@on_ranks(2, ["c10d"])
@torch.no_grad()
def test_a_decode_loop_keeps_what_it_will_need_next():
    layers = [nn.Linear(256, 256, bias=False) for _ in range(8)]
    model = lazyshard.shard(nn.Sequential(*layers), max_gathered_bytes=5 * layers[0].weight.nbytes)
    decode = lambda laps: [model(torch.ones(256)) for _ in range(laps)]
    decode(3)
    assert cost(model, lambda: decode(10)).gathers <= 10 * 5
