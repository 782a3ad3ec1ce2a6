"""The device computes what the CPU does, and behaves as CUDA and NCCL do."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

import sim

pytestmark = pytest.mark.simulated


def on_sim(size):
    return on_ranks(size, ["c10d"], "sim")


class Attention(nn.Linear):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, super().forward(x), x, is_causal=True)


@on_sim(2)
def test_layers_give_the_values_of_the_cpu():
    def run(layer, x):
        torch.manual_seed(1)
        y = layer(x)
        y = y[0] if isinstance(y, tuple) else y
        (y * torch.randn(y.shape, device=y.device)).sum().backward()
        return [y, *(p.grad for p in layer.parameters()), *layer.buffers()]

    x = torch.randn(2, 3, 4)
    layers = nn.Conv1d(3, 2, 2), nn.BatchNorm1d(3), nn.LSTM(4, 5), nn.GRU(4, 5), Attention(4, 4)
    for layer in layers:
        actual = run(copy.deepcopy(layer).to("sim"), x.to("sim"))
        torch.testing.assert_close(actual, run(layer, x), check_device=False)


@on_sim(2)
def test_dropout_follows_the_state_of_the_device():
    x, state = torch.ones(64, device="sim"), torch.sim.get_rng_state()
    first = F.dropout(x)
    assert set(first.tolist()) == {0, 2} and not first.equal(F.dropout(x))
    torch.sim.set_rng_state(state)
    assert first.equal(F.dropout(x))


@on_sim(2)
def test_autocast_follows_the_lists_of_cuda():
    x = torch.ones(2, 2, device="sim")
    for dtype in torch.half, torch.bfloat16:
        with torch.autocast("sim", dtype):
            y = x @ x
            assert (y.dtype, y.relu().dtype, y.softmax(0).dtype) == (dtype, dtype, torch.float)


@on_sim(2)
def test_only_scalars_and_indices_may_be_on_the_cpu():
    x = torch.arange(3, device="sim")
    assert (x * torch.tensor(2))[torch.tensor([2, 1])].tolist() == [4, 2]
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)


@on_sim(2)
def test_memory_is_counted_and_reused():
    before = torch.accelerator.memory_stats()
    torch.accelerator.reset_peak_memory_stats()
    pointers = {torch.empty(1024, device="sim").data_ptr() for _ in range(3)}
    after = torch.accelerator.memory_stats()
    assert len(pointers) == 1
    assert after["allocated_bytes.all.peak"] == before["allocated_bytes.all.current"] + 4096
    growth = {"allocation.all.allocated": 3, "allocated_bytes.all.allocated": 3 * 4096}
    assert {name: after[name] - before[name] for name in growth} == growth


@on_sim(2)
def test_costs_are_counted():
    dist.all_reduce(x := torch.ones(4, device="sim"))  # The first of its kind also connects.
    before = sim.counts()
    x.neg_()
    dist.all_reduce(x)
    torch.accelerator.current_stream().query()
    x.copy_(x.cpu())
    for _ in range(2):
        with torch.Stream():  # No block belongs to it yet.
            x.new_empty(1), x.new_empty(0)
    costs = dict(launches=4, host_syncs=3, allocator_misses=2, bytes_through_host=32, collectives=1)
    assert sim.counts() - before == costs


@on_sim(2)
def test_collectives_move_data():
    rank = dist.get_rank()
    all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    for dtype in torch.uint8, torch.half, torch.bfloat16, torch.float:
        whole = torch.full((4,), 2 + 2 * rank, dtype=dtype, device="sim")
        part = whole.new_empty(2)
        all_gather(whole, whole.chunk(2)[rank])
        assert whole.tolist() == [2, 2, 4, 4]
        reduce_scatter(part, whole + 2 * rank, dist.ReduceOp.AVG)
        assert part.tolist() == [3 + 2 * rank] * 2
        dist.all_reduce(part, dist.ReduceOp.MAX)
        assert part.tolist() == [5, 5]
        dist.broadcast(part.add_(rank), 1)
        assert part.tolist() == [6, 6]


@on_sim(2)
def test_issuing_and_waiting_do_not_block_the_host():
    x, group = torch.ones(4, device="sim"), dist.new_group()
    if dist.get_rank() == 1:
        dist.barrier()
    dist.all_reduce(x)
    work = dist.all_reduce(x, group=group, async_op=True)
    work.wait()
    if dist.get_rank() == 0:
        assert not work.is_completed() and not torch.accelerator.current_stream().query()
        dist.barrier()
    while not work.is_completed():
        time.sleep(0.001)
    with torch.Stream():
        assert x.tolist() == [4] * 4


@on_sim(4)
def test_a_mesh_has_a_group_for_each_dimension():
    mesh, rank = init_device_mesh("sim", (2, 2)), dist.get_rank()
    sums = [torch.tensor(rank, device="sim") for _ in range(2)]
    for dim, total in enumerate(sums):
        dist.all_reduce(total, group=mesh.get_group(dim))
    assert [total.item() for total in sums] == [2 + 2 * (rank % 2), 1 + 4 * (rank // 2)]
