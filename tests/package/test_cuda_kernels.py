"""The kernels that only CUDA has, which the simulator cannot stand in for."""

import sys

import pytest
import torch
import torch.nn.functional as F
from cases.common import (
    IN,
    WIDTH,
    Net,
    batch,
    mse,
    placed,
    probe,
    seeded,
    sgd,
    tolerance,
    train,
    update,
)
from parity import NARROW_TOLERANCE, assert_parity, cases_in
from ranks import DEVICE_TRANSPORTS, accelerator
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from package.test_pointer_users import Scale, compiled_whole_case, inductor_case


def inputs(env, step, *shape):
    return placed(torch.randn(shape, generator=seeded(1000 * (env.rank + 1) + step)))


def flat(model):
    return torch.cat([p.detach().float().flatten() for p in model.parameters()])


def case_cudnn_convolutions(env):
    layers = nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.Tanh(), nn.Conv2d(16, 16, 3, groups=16)
    model = nn.Sequential(*layers, nn.ConvTranspose2d(16, 4, 2))
    model = env.wrap(model.to(memory_format=torch.channels_last))
    optimizer = sgd(model)
    losses = [
        update(optimizer, model(inputs(env, s, 4, 8, 9, 9)).square().mean()) for s in range(3)
    ]
    return {"losses": losses, "weights": flat(model)}


def case_cudnn_recurrent_layers(env):
    results = {}
    for kind in nn.LSTM, nn.GRU:
        model = env.wrap(kind(IN, WIDTH, num_layers=2, bidirectional=True))
        optimizer = sgd(model)
        for step in range(3):
            packed = nn.utils.rnn.pack_padded_sequence(inputs(env, step, 5, 3, IN), [5, 3, 2])
            update(optimizer, model(packed)[0].data.square().mean())
            model.flatten_parameters()
        results[kind.__name__] = flat(model)
    return results


@tolerance(NARROW_TOLERANCE)
def case_flash_attention_in_float16_with_a_scaler_and_a_fused_step(env):
    layer = nn.TransformerEncoderLayer(64, 2, 96, dropout=0.0, batch_first=True)
    model = env.wrap(nn.TransformerEncoder(layer, 3))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-3, fused=True)
    scaler, scales = torch.amp.GradScaler(init_scale=2.0**10), []
    for step in range(4):
        x = inputs(env, step, 2, 16, 64)
        with torch.autocast("cuda", torch.float16), sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            loss = F.mse_loss(model(x), x.flip(-1))
        overflow = 1e30 if (step, env.rank) == (1, 0) else 1
        scaler.scale(loss * overflow).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        scales.append(scaler.get_scale())
    assert scales == [1024, 512, 512, 512]
    return {"weights": flat(model), "fast path": probe(model.eval(), x)}


def case_optimizers_that_keep_their_step_on_the_device(env):
    results = {}
    for name in "capturable", "fused":
        model = env.wrap(Net())
        rate = placed(torch.tensor(0.02))
        train(env, model, torch.optim.Adam(model.parameters(), rate, eps=1e-3, **{name: True}))
        results[name] = flat(model)
    return results


@tolerance(NARROW_TOLERANCE)
def case_grouped_matmuls(env):
    experts = env.wrap(nn.ParameterList([torch.randn(8, 256, 256).div(16).bfloat16()]))
    optimizer = sgd(experts)
    ends = placed(torch.tensor([0, 16, 16, 16, 48, 48, 48, 64], dtype=torch.int32))
    route = lambda step: F.grouped_mm(
        inputs(env, step, 64, 256).bfloat16(), experts[0].mT, offs=ends
    )
    for step in range(3):
        update(optimizer, route(step).float().square().sum() / 64)
    with torch.no_grad():
        return {"weights": flat(experts), "alone": route(3).float() if env.rank == 0 else 0}


def case_matmuls_in_float8(env):
    model = env.wrap(nn.Linear(32, 48, bias=False).to(torch.float8_e4m3fn).requires_grad_(False))
    x, one = inputs(env, 0, 16, 32).to(torch.float8_e4m3fn), placed(torch.ones(()))
    if torch.cuda.get_device_capability() < (8, 9):
        return {"output": x.float() @ model.weight.float().T}
    return {"output": torch._scaled_mm(x, model.weight.T, one, one, out_dtype=torch.float32)}


def case_triton_kernels(env):
    from package.triton_kernel import scale

    model = env.wrap(nn.ParameterList(torch.rand(50) + 0.5 for _ in range(6)))
    optimizer = sgd(model, lr=0.01)
    for step in range(4):
        h = inputs(env, step, 50)
        for weight in model:
            h = Scale.apply(h, weight, scale)
        update(optimizer, h.square().mean())
    return {"weights": flat(model)}


def case_inductor_with_cuda_graphs(env):
    model = env.wrap(Net(depth=3))
    forward = torch.compile(model, mode="reduce-overhead") if env.sharded else model
    losses = train(env, forward, sgd(model, lr=0.02), range(6))
    torch.compiler.reset()
    return {"losses": losses, "weights": flat(model)}


def case_a_stream_of_the_programs_own(env):
    model, stream = env.wrap(Net(depth=6)), torch.cuda.Stream()
    optimizer = sgd(model, lr=0.02)
    for step in range(6):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(5_000_000)  # So that the host runs ahead.
            mse(model, batch(env, step)).backward()
        torch.cuda.current_stream().wait_stream(stream)
        optimizer.step()
        optimizer.zero_grad()
    return {"weights": flat(model), "probe": probe(model)}


@pytest.mark.skipif(not accelerator().startswith("cuda"), reason="it needs --device cuda")
@pytest.mark.parametrize("transport", DEVICE_TRANSPORTS)
@pytest.mark.parametrize(
    "case", [*cases_in(sys.modules[__name__]), inductor_case, compiled_whole_case]
)
def test_matches_the_unsharded_model(world, case, transport):
    assert_parity(world(2, "sim"), case, transport, seconds=400)
