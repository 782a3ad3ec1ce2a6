import copy
import inspect
import io
import pickle
import threading

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, batch, mse, placed, probe, sgd, train
from everywhere import under
from features import cast_by_hand, options_for
from parity import Env, averaging_by_hand
from ranks import on_ranks
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from twins import Twins, gradients, weights

import lazyshard
from lazyshard import MixedPrecision

BF16 = MixedPrecision(torch.bfloat16)


@on_ranks(2, ["c10d", "_backend"])
def test_forward_is_narrow_and_everything_else_is_not():
    # So backward reads the first layer too. A prefetch that no op reads may or may not be sent.
    figures, x = [], torch.ones(64, requires_grad=True)
    for precision in None, BF16:
        model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(12)))
        lazyshard.shard(model, mixed_precision=precision)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            (output := model(x)).sum().backward()
            optimizer.step()
        figures.append(lazyshard.stats(model))
    assert output.dtype == model[3](torch.ones(64)).dtype == torch.bfloat16
    state = [
        *model.state_dict().values(),
        model[0].weight.grad,
        *optimizer.state[model[0].bias].values(),
    ]
    assert {tensor.dtype for tensor in state} == {torch.float32}
    wide, narrow = figures
    assert (wide.received_bytes, wide.window_bytes) == (
        2 * narrow.received_bytes,
        2 * narrow.window_bytes,
    )
    assert 0 < narrow.peak_gathered_bytes <= narrow.window_bytes


@under()
def test_gradients_travel_in_reduce_dtype_and_accumulate_in_float32(features):
    fine = 1 + 2**-12  # bfloat16 rounds it to 1.
    for reduce_dtype, expected in (torch.float32, fine), (torch.bfloat16, 1.0):
        model = placed(nn.Linear(5, 1, bias=False))
        precision = MixedPrecision(reduce_dtype=reduce_dtype)
        lazyshard.shard(model, mixed_precision=precision, **options_for(features, model))
        scale = dist.get_world_size() * (dist.get_rank() == 0)
        model(placed(torch.full((5,), fine * scale))).sum().backward()
        assert_close(model.weight.grad.tolist(), [[expected] * 5], rtol=1e-6, atol=0)
        model(placed(torch.full((5,), 2**-12 * scale))).sum().backward()
        assert_close(model.weight.grad.tolist(), [[expected + 2**-12] * 5], rtol=2e-6, atol=0)


@under(
    (3, "cpu", "c10d", ""),
    (3, "cpu", "shm", ""),
    (3, "sim", "c10d", ""),
    (3, "sim", "c10d", "offload"),
)
def test_float16_with_a_grad_scaler(features):
    def run(model):
        optimizer, scales = sgd(model, lr=0.02), []
        scaler = torch.amp.GradScaler(env.device.type, init_scale=2.0**19)
        for step in range(6):
            x, y = batch(env, step)
            scaler.scale((model(x).float() - y).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        return scales, weights(model)

    env, plain = Env(True, "", features), Net()
    model = env.wrap(copy.deepcopy(plain), mixed_precision=MixedPrecision(torch.half))
    cast_by_hand(plain, torch.half)
    scales, actual = run(model)
    with averaging_by_hand([plain]):
        expected_scales, expected = run(plain)
    assert scales == expected_scales and scales[0] > scales[-2] == scales[-1]
    assert_close(actual, expected, rtol=2e-3, atol=2e-3)


@on_ranks(2)
def test_buffers_norms_and_whole_embeddings():
    build = lambda: nn.Sequential(
        nn.Embedding(9, 4, max_norm=1), nn.Linear(4, 3), nn.BatchNorm1d(3)
    )
    for buffer_dtype in None, torch.bfloat16:
        plain = build()
        model = lazyshard.shard(
            copy.deepcopy(plain), mixed_precision=MixedPrecision(torch.bfloat16, None, buffer_dtype)
        )
        output = model(torch.arange(9))
        output.sum().backward()
        assert output.dtype == torch.bfloat16 and all(
            p.grad is not None for p in model.parameters()
        )
        assert [b.dtype for b in model.buffers()] == [buffer_dtype or torch.float32] * 2 + [
            torch.long
        ]
        assert_close(output.float(), plain(torch.arange(9)), rtol=0.05, atol=0.05)
        assert_close(model[0].weight, plain[0].weight)


@on_ranks(2)
def test_checkpointed_code_that_reads_parameters_itself_sees_the_casts():
    class Direct(Net):
        def forward(self, x):
            body = lambda h: self.blocks[0](h) @ self.head.weight.t()
            return checkpoint(body, self.stem(x), use_reentrant=self.reentrant)

    for reentrant in True, False:
        twins = Twins(["bfloat16"], Direct())
        twins.sharded.reentrant, twins.plain.reentrant = reentrant, False
        mse(twins.sharded, batch(twins.env, 0)).backward()
        with twins.averaging(), pytest.MonkeyPatch.context() as patch:
            patch.setitem(globals(), "checkpoint", lambda body, h, **_: body(h))
            mse(twins.plain, batch(twins.env, 0)).backward()
        assert_close(gradients(twins.sharded), gradients(twins.plain))


@on_ranks(2)
def test_gradients_are_reduced_during_the_backward_not_after_it():
    model = lazyshard.shard(
        nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))), mixed_precision=BF16
    )
    seen = []
    model[0].register_forward_hook(
        lambda _, __, h: (
            h.register_hook(lambda _: seen.append(lazyshard.stats(model).reductions)) and None
        )
    )
    model(torch.ones(256)).sum().backward()
    assert seen[0] >= lazyshard.stats(model).reductions / 2


@on_ranks(2)
def test_the_parameters_come_back_after_any_exception():
    def interrupt(*_):
        raise KeyboardInterrupt

    model = lazyshard.shard(Net(), mixed_precision=BF16)
    parameters = list(model.parameters())
    with model.head.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        model(PROBE)
    with (
        model.head.register_forward_pre_hook(lambda head, _: head.weight.data.clamp_(0, 1)),
        pytest.raises(RuntimeError, match="would write to 'head.weight' inside a forward"),
    ):
        model(PROBE)
    threads = [threading.Thread(target=lambda: [probe(model) for _ in range(10)]) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))


@on_ranks(2, ["c10d"])
def test_copies_pickles_and_unshard_give_an_ordinary_model():
    plain = Net()
    model = lazyshard.shard(copy.deepcopy(plain), mixed_precision=BF16, device="cpu")
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    torch.save(model, file := io.BytesIO())
    assert b"lazyshard" not in file.getvalue()
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)), lazyshard.unshard(model):
        assert_close(probe(other), probe(plain))


@on_ranks(2, ["c10d"])
def test_tracers_and_compilers_see_the_casts():
    twins = Twins(["bfloat16"])
    model, expected = twins.sharded, probe(twins.plain)
    assert_close(make_fx(lambda x: probe(model, x))(PROBE)(PROBE), expected)
    assert_close(torch.export.export(model, (PROBE,)).module()(PROBE), expected)
    with twins.averaging():
        losses = train(twins.env, twins.plain)
    whole = torch.compile(model, backend="aot_eager", fullgraph=True)
    actual = train(twins.env, whole, optimizer := sgd(model), range(2))
    for block in model.blocks:
        block.compile(backend="aot_eager", fullgraph=True)
    assert_close(actual + train(twins.env, model, optimizer, [2]), losses, rtol=1e-3, atol=1e-3)
    torch.compiler.reset()
