"""What concerns a device with streams. The simulated one fails any test that races."""

import collections
import copy
import dataclasses
from unittest import mock

import pytest
import torch
from cases.common import PROBE, Net, adam, batch, mse, placed, probe, sgd, train, update
from dispatch.test_modes import OpLog
from everywhere import under
from features import options_for
from parity import Env, averaging_by_hand
from ranks import on_ranks, rank_device
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from twins import Twins, weights

import lazyshard

Pair = collections.namedtuple("Pair", "left right")
ON_SIM = [
    (3, "sim", "c10d", features) for features in ("", "bfloat16", "offload", "bfloat16+offload")
] + [(3, "sim", "peer", features) for features in ("", "bfloat16")]


def on_sim(size):
    return on_ranks(size, ["c10d"], "sim")


@dataclasses.dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    rest: object = None


class NoRecordStream(OpLog):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert "record_stream" not in str(op)
        return super().__torch_dispatch__(op, types, args, kwargs)


@under(*ON_SIM)
def test_a_mode_sees_the_unsharded_step_and_no_record_stream(features):
    """The forward runs on two streams, so that gathered buffers change streams too."""
    narrow, side = "bfloat16" in features, torch.Stream(rank_device())

    class TwoStreams(Net):
        def forward(self, x):
            h, main = self.encode(x), torch.accelerator.current_stream()
            side.wait_stream(main)
            with side:
                loss = self.head(h).sum() + self.blocks[0].up(h).sum()
            main.wait_stream(side)
            return loss

    def log(model):
        optimizer, modes = adam(model), []
        for step in range(3):
            x = batch(Env(False, ""), step)[0].to(torch.bfloat16 if narrow else torch.float32)
            with NoRecordStream() as mode:
                update(optimizer, model(x))
            torch.accelerator.synchronize()
            modes.append(mode.ops)
        return modes

    plain = TwoStreams(depth=4)
    model = lazyshard.shard(copy.deepcopy(plain), **options_for(features, plain))
    actual, expected = log(model), log(plain.bfloat16() if narrow else plain)
    assert all(expected) and actual == expected


@under(*ON_SIM)
def test_reads_on_other_streams_and_the_users_own_record_stream(features):
    twins, side = Twins(features), torch.Stream(rank_device())
    for step in range(3):
        update(sgd(twins.sharded), mse(twins.sharded, batch(twins.env, step)))
        torch.accelerator.synchronize()
        expected = probe(twins.sharded)
        with side:
            for p in twins.sharded.parameters():
                p.record_stream(side)
                p[0].record_stream(side)
            actual = probe(twins.sharded)
        probe(twins.sharded)  # It reuses the window while the side stream may still be reading.
        torch.accelerator.synchronize()
        assert_close(actual, expected)


@on_sim(2)
def test_record_stream_protects_the_shard():
    tensor, side = lazyshard.shard_tensor(placed(torch.ones(300))), torch.Stream(rank_device())
    side.wait_stream(torch.accelerator.current_stream())
    with lazyshard.collective():
        doubled = tensor * 2
        side.wait_stream(torch.accelerator.current_stream())
        with side:
            result = doubled + 1
        doubled.record_stream(side)
        del doubled
        others = [tensor * 3 for _ in range(8)]  # Unrecorded, one would take its block.
    torch.accelerator.synchronize()
    assert (result.sum().item(), others[-1].sum().item()) == (900, 900)


@on_sim(3)
def test_offload_keeps_shards_gradients_and_state_on_the_host():
    used = lambda: torch.accelerator.memory_stats()["allocated_bytes.all.current"]
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(24)))
    size = sum(p.nbytes for p in model.parameters())
    before = used()
    lazyshard.shard(model, device=rank_device(), cpu_offload=True)
    optimizer = torch.optim.AdamW(model.parameters())
    assert used() <= before
    for _ in range(3):
        model(torch.ones(128)).sum().backward()
        optimizer.step()
    for p in model.parameters():
        assert p.device == p.grad.device == optimizer.state[p]["exp_avg"].device == rank_device()
        assert lazyshard.local_shard(p).is_pinned() and lazyshard.local_shard(p.grad).is_pinned()
        assert lazyshard.local_shard(optimizer.state[p]["exp_avg"]).is_cpu
    assert used() - before < 0.6 * size  # On the device, the state alone would be 4/3 of it.


@under(*ON_SIM, (4, "sim", "c10d", "hybrid"))
def test_a_steady_step_allocates_only_the_new_gradient_shards(features):
    """The baseline is the same step on a plain model, which makes the same dense gradients."""
    count = lambda: torch.accelerator.memory_stats()["allocation.all.allocated"]

    def allocations(model, x):
        optimizer, counts = torch.optim.SGD(model.parameters(), foreach=False), []
        for _ in range(6):
            before = count()
            model(x).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            counts.append(count() - before)
        return min(counts[3:])

    plain = placed(nn.Sequential(*(nn.Linear(96, 96) for _ in range(8))))
    model = lazyshard.shard(copy.deepcopy(plain), **options_for(features, plain))
    x = placed(torch.ones(2, 96, dtype=torch.bfloat16 if "bfloat16" in features else None))
    actual, expected = allocations(model, x), allocations(plain.to(x.dtype), x)
    assert actual - expected == (0 if "offload" in features else len(list(model.parameters())))


@on_sim(2)
def test_to_device_keeps_containers():
    x, packed = (
        torch.ones(2, requires_grad=True),
        pack_sequence([torch.ones(1), torch.ones(2)], False),
    )
    inputs = collections.defaultdict(list, a=Pair(x, [x, "text", {x}]), b=Sample(x, (packed, None)))
    inputs["c"] = collections.OrderedDict(d=collections.UserDict(e=x), f=[1, 2])
    moved = lazyshard.to_device(inputs, rank_device().type)
    (a, b, c), kind = moved.values(), rank_device().type
    assert [type(item) for item in (moved, a, a.right[2], b, b.rest, c, c["d"])] == [
        type(item)
        for item in (inputs, inputs["a"], set(), inputs["b"], (), inputs["c"], inputs["c"]["d"])
    ]
    assert a.left.device == rank_device() and a.left is a.right[0] is b.x is c["d"]["e"]
    assert c["f"] is inputs["c"]["f"] and inputs["b"].x is x and inputs["c"]["d"]["e"] is x
    assert [t.device.type for t in b.rest[0]] == [kind, "cpu", kind, kind]
    (a.left * 3).sum().backward()
    assert x.grad.tolist() == [3, 3] and lazyshard.to_device(a, "cpu").left.is_cpu


@on_sim(2)
def test_device_moves_the_model_and_its_inputs_on_a_side_stream():
    class Streams(OpLog):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            assert "record_stream" not in str(op)
            self.ops.append((str(op), torch.accelerator.current_stream()))
            return op(*args, **(kwargs or {}))

    plain = nn.Sequential(nn.Linear(8, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))
    model = copy.deepcopy(plain)
    placed(model[2])
    with pytest.raises(
        ValueError, match=f"'0.weight' is on cpu but '2.weight' is on {rank_device()}.*device="
    ):
        lazyshard.shard(model)
    lazyshard.shard(model, device=rank_device().type)
    assert {t.device for t in model.state_dict().values()} == {rank_device()}
    with Streams() as mode:
        output = model(PROBE)
    (name, stream), *rest = mode.ops
    assert "_to_copy" in name and {other for _, other in rest} == {
        torch.accelerator.current_stream()
    } != {stream}
    assert_close(output.cpu(), plain(PROBE))
    assert (
        lazyshard.shard(nn.Identity(), device=rank_device().type)(input=Sample(PROBE)).x.device
        == rank_device()
    )
    assert lazyshard.shard(Net(), device="cpu")(placed(PROBE)).is_cpu


@on_sim(2)
def test_data_assignment_and_moves_between_devices_keep_ties_and_shards():
    def run(model):
        model.blocks[1].up.weight = model.blocks[0].up.weight
        yield
        model.cpu().to(rank_device())
        model.head.bias.data = placed(torch.arange(4.0))
        assert model.blocks[1].up.weight is model.blocks[0].up.weight
        yield train(Env(True, ""), model)

    model = Net()
    plain = copy.deepcopy(model)
    ours, theirs = run(model), run(plain)
    next(ours), next(theirs)
    lazyshard.shard(model)
    next(ours)
    with averaging_by_hand([plain]):
        next(theirs)
    assert all(map(lazyshard.is_sharded, model.parameters()))
    assert_close(weights(model), weights(plain))


@on_ranks(2, ["c10d"])
def test_flatten_parameters_never_reaches_for_cudnn():
    """It first asks whether cuDNN would take the weights, and then reads their pointers."""
    for model, asks in (nn.LSTM(2, 3), True), (lazyshard.shard(nn.LSTM(2, 3)), False):
        with (
            mock.patch.object(torch.Tensor, "is_cuda", True),
            mock.patch("torch.backends.cudnn.is_acceptable", return_value=False) as question,
        ):
            model.flatten_parameters()
        assert question.called == asks
