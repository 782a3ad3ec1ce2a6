"""What CUDA, NCCL and gloo on a GPU demand, and the CPU does not. The simulator demands it too."""

import contextlib
import copy
import gc
import os
import re
from unittest import mock

import pytest
import sim
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, placed, seeded, train
from launch import start_ranks
from parity import Env, averaging_by_hand
from ranks import DEVICE_TRANSPORTS, accelerator, on_ranks, rank_device
from runtime.test_device_traffic import Training
from sim import GLOO_BACKEND
from torch import nn
from torch.testing import assert_close
from twins import Twins, weights

import lazyshard

pytestmark = pytest.mark.core


def on_device(size):
    return on_ranks(size, DEVICE_TRANSPORTS, "sim")


@pytest.mark.parametrize("last", ["model[0](x)", "model[0].bias.data.zero_()"])
@pytest.mark.parametrize("transport", DEVICE_TRANSPORTS)
def test_the_exit_handshake_finishes_a_prefetch_or_a_write(last, transport):
    source = f"""
model = torch.nn.Sequential(*(torch.nn.Linear(600, 600) for _ in range(4)))
lazyshard.shard(model, device=device, transport={transport!r})
x = torch.ones(600, device=device)
for _ in range(2):
    model(x).sum().backward()
{last}
dist.destroy_process_group()
"""
    for status, output in start_ranks(2, source, accelerator()):
        assert status == 0 and "lazyshard:" not in output and "sim:" not in output, output


def test_a_default_group_that_was_started_anew_can_be_split():
    source = """
dist.destroy_process_group()
dist.init_process_group(backend, init_method=store + "-again", rank=rank, world_size=2)
os.environ["LAZYSHARD_TRANSPORT"] = "_backend"
model = lazyshard.shard(torch.nn.Linear(2, 1))
model(torch.ones(2) * rank).backward()
print(model.weight.grad.tolist())
"""
    assert start_ranks(2, source) == [(0, "[[0.5, 0.5]]\n")] * 2


@pytest.mark.skipif(torch.__version__ >= "2.12", reason="its flight recorder takes a lock")
def test_communicators_are_in_the_flight_recorder_before_other_threads_use_them():
    source = """
import json

def recorded():
    return len(json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["pg_status"])

os.environ["LAZYSHARD_TRANSPORT"] = "_backend"
dist.barrier()
model = lazyshard.shard(torch.nn.Linear(2, 1))
before = recorded()
for _ in range(3):
    model(torch.ones(2)).backward()
print(recorded() - before)
"""
    assert start_ranks(2, source) == [(0, "0\n")] * 2


@contextlib.contextmanager
def capturing():
    if rank_device().type != "sim":
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            yield
        return
    torch.ops.sim.set_capturing(True)
    try:
        yield
    finally:
        torch.ops.sim.set_capturing(False)


can_see_captures = pytest.mark.skipif(
    accelerator() == "sim" and not hasattr(torch.Stream, "is_capturing"),
    reason="torch 2.11 cannot ask a device other than CUDA",
)


@can_see_captures
@on_device(2)
def test_a_graph_capture_is_refused_and_training_goes_on():
    twins, x = Twins(), placed(PROBE)
    model, weight = twins.sharded, twins.sharded.head.weight
    train(twins.env, model)
    loss, optimizer = model(x).sum(), torch.optim.SGD(model.parameters())
    dist.barrier()
    for action, subject in [
        (lambda: model.head(torch.ones(16, device=x.device)), "'head.bias'"),  # In the window.
        (lambda: model(x), "'stem.bias'"),
        (lambda: lazyshard.full_tensor(weight), "'head.weight'"),
        (lambda: weight.detach().norm(), "'head.weight'"),
        (lambda: weight.data.mul_(2), "'head.weight'"),
        (loss.backward, r"backward\(\)"),
        (optimizer.step, r"optimizer.step\(\)"),
    ]:
        message = f"rank {dist.get_rank()} is capturing a graph.*{subject}.*outside the capture"
        with capturing(), pytest.raises(RuntimeError, match=message):
            action()
    dist.barrier()  # To answer a read, a rank waits for its device, which a capture forbids.
    with lazyshard.gathered(weight):
        dist.barrier()
        with capturing(), pytest.raises(RuntimeError, match="capturing"):
            weight * 2
    dist.barrier()
    train(twins.env, model)
    with twins.averaging():
        train(twins.env, twins.plain), train(twins.env, twins.plain)
    assert_close(weights(model), weights(twins.plain))


@can_see_captures
@on_device(2)
def test_weights_that_a_rank_holds_whole_can_be_captured():
    twins, x = Twins(("no_shard",)), placed(PROBE)
    expected = twins.plain(x)
    with torch.no_grad(), contextlib.ExitStack() as stack:
        if rank_device().type == "sim":
            stack.enter_context(capturing())
        else:
            stack.callback((graph := torch.cuda.CUDAGraph()).replay)
            stack.enter_context(torch.cuda.graph(graph))
        output = twins.sharded(x)
    assert_close(output, expected)


@on_ranks(2, ["c10d"])
def test_flatten_parameters_leaves_the_casts_of_mixed_precision_alone():
    precision = lazyshard.MixedPrecision(torch.bfloat16)
    model = lazyshard.shard(nn.LSTM(2, 3), mixed_precision=precision)
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch("torch.backends.cudnn.is_acceptable", return_value=True),
    ):
        assert model(torch.ones(4, 1, 2))[0].dtype == torch.bfloat16


@on_device(2)
def test_an_rnn_trains_in_float16():
    plain, x = placed(nn.GRU(2, 3)), placed(torch.ones(4, 1, 2))
    precision = lazyshard.MixedPrecision(torch.float16)
    model = lazyshard.shard(copy.deepcopy(plain), mixed_precision=precision)
    for run, inputs in (model, x), (plain.half(), x.half()):
        run(inputs)[0].sum().backward()
    actual = lazyshard.full_tensor(model.weight_hh_l0.grad)
    assert_close(actual.half(), plain.weight_hh_l0.grad, rtol=1e-2, atol=1e-3)


@on_ranks(3, ["c10d"], "sim")
def test_gloo_moves_the_tensors_of_a_device():
    kind = rank_device().type
    group = dist.new_group(backend=f"cpu:gloo,{kind}:{GLOO_BACKEND if kind == 'sim' else 'gloo'}")
    for options in {}, {"cpu_offload": True}, {"strategy": "no_shard"}:
        plain, env = Net(depth=4), Env(True, "")
        model = lazyshard.shard(copy.deepcopy(plain), group=group, **options)
        train(env, model)
        assert lazyshard.stats(model).planned_gathers > 0
        with averaging_by_hand([plain]):
            train(env, plain)
        assert_close(weights(model), weights(plain))


def test_every_op_with_a_kernel_and_a_derivative_of_its_own_is_intercepted_whole():
    """Otherwise its CompositeImplicitAutograd kernel would serve our key, and decompose it."""
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    dump = torch._C._dispatch_dump
    fused = [
        name
        for name in torch._C._dispatch_get_all_op_names()
        if name.startswith("aten::") and has(name, "CompositeImplicitAutograd")
        if has(name, "Autograd") and (has(name, "CPU") or has(name, "CUDA"))
    ]
    assert fused and [name for name in fused if "CustomRNGKeyId" not in dump(name)] == []


@pytest.mark.simulated
@on_ranks(1, ["auto"], "sim")
def test_rms_norm_runs_as_one_kernel():
    def launches(norm):
        before = sim.counts()
        output = norm(x)
        count = (sim.counts() - before)["launches"]
        output.square().sum().backward()
        return count, output, lazyshard.full_tensor(norm.weight.grad)

    plain, x = placed(nn.RMSNorm(8)), placed(PROBE)
    expected = launches(copy.deepcopy(plain))
    assert expected[0] == 1
    assert_close(launches(lazyshard.shard(plain)), expected)


@on_device(3)
def test_the_average_of_bfloat16_gradients_has_no_bias():
    """1/3 in bfloat16 is 0.2% too large."""
    model = lazyshard.shard(placed(nn.Linear(20_000, 1, bias=False)).bfloat16())
    inputs = [torch.randn(20_000, generator=seeded(rank)).exp().bfloat16() for rank in range(3)]
    model(placed(inputs[dist.get_rank()])).backward()
    ratios = lazyshard.full_tensor(model.weight.grad).cpu() / torch.stack(inputs).double().mean(0)
    assert abs(ratios.mean() - 1) < 3e-4


@torch.library.custom_op("cuda_rules::address", mutates_args=())
def address(tensor: torch.Tensor) -> int:
    return tensor.data_ptr()


def assert_aligned(size, **options):
    layers = (nn.Linear(size + index, 3) for index in range(8))
    model = lazyshard.shard(placed(nn.ParameterList(layer.weight for layer in layers)), **options)
    with torch.no_grad():
        assert [address(p) % 256 for _ in range(2) for p in model] == [0] * 16


@on_device(3)
def test_gathered_weights_are_aligned_as_the_allocator_would():
    """cuBLASLt chooses its kernel by the alignment, up to 256 bytes."""
    assert_aligned(7)
    assert_aligned(7, strategy="no_shard")
    assert_aligned(100, max_gathered_bytes=3000)


@pytest.mark.skipif(not accelerator().startswith("cuda"), reason="the simulator has its own counts")
@on_device(2)
def test_a_steady_step_asks_cuda_for_no_sync_and_no_copy_through_the_host():
    # For c10d's gathers, split_with_sizes_copy uploads a table of pointers from pinned memory.
    uploads = "HtoD" if os.environ["LAZYSHARD_TRANSPORT"] == "peer" else "Pageable"
    for features in (), ("bfloat16",):
        training = Training(features).settle()
        gc.collect()  # Freeing an earlier model's arena would wait for the device.
        with torch.profiler.profile() as profile, torch.profiler.record_function("steps"):
            training.settle()
        events = profile.events()
        end = next(event.time_range.end for event in events if event.name == "steps")
        names = {event.name for event in events if event.time_range.start < end}  # It syncs then.
        assert "cudaLaunchKernel" in names
        assert any("lazyshard" in n and "pack" in n for n in names), "it was built without nvcc"
        assert [name for name in names if re.search(f"Synchronize|DtoH|{uploads}", name)] == []
