"""lazyshard.DistributedDataParallel beside torch's own, in the same programs."""

import copy
import functools
import gc
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from cases.common import WIDTH, Block, Net, adam, batch, mse, placed, probe, sgd, train, update
from parity import Env
from ranks import meet_outside_collectives, on_ranks, rank_device
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.testing import assert_close
from twins import gradients, weights

import lazyshard

pytestmark = pytest.mark.core
Stock = nn.parallel.DistributedDataParallel
with_norms = functools.partial(Net, lambda: nn.Sequential(nn.BatchNorm1d(WIDTH), Block()))


class Branching(Net):
    def forward(self, x, block=0):
        return self.head(self.blocks[block](self.stem(x)))


def buffers(model):
    return [buffer.clone() for buffer in model.buffers()]


def program_stock_loop(env, wrap):
    model = wrap(with_norms())
    losses = train(env, model, adam(model))
    assert all(name.startswith("module.") for name in model.state_dict())
    return losses, buffers(model), probe(model.eval()), probe(model.module)


def program_buffers_stay_local(env, wrap):
    model = with_norms()
    model.blocks[0][0].running_mean.fill_(env.rank)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        model = wrap(model, broadcast_buffers=0)
    return train(env, model), buffers(model)


def program_no_first_sync(env, wrap):
    model = wrap(Net(), init_sync=False)
    return train(env, model), weights(model)


def program_unused_parameters(env, wrap):
    model = wrap(Branching(depth=4), find_unused_parameters=True)
    optimizer = sgd(model)
    for step in range(3):
        mse(model, batch(env, step), block=(env.rank + step) % 2).backward()
        seen = gradients(model)
        optimizer.step()
        optimizer.zero_grad()
    return seen, weights(model)


def program_static_graph(env, wrap):
    model = wrap(Branching(), static_graph=True, gradient_as_bucket_view=True, bucket_cap_mb=1)
    return train(env, model), weights(model)


def program_unequal_accumulation(env, wrap):
    model = wrap(Net())
    optimizer = sgd(model, lr=0.02)
    update(optimizer, mse(model, batch(env, 99)))
    update(optimizer, mse(model, batch(env, 98)))  # DDP's second forward is collective.
    for step in range(2):
        with model.no_sync():
            for micro in range(env.rank + step):
                mse(model, batch(env, 10 * step + micro)).backward()
        update(optimizer, mse(model, batch(env, step)))
    return weights(model)


def program_the_forward_decides(env, wrap):
    model, seen = wrap(Net()), []
    for step, syncs in enumerate([False, True, False]):
        model.require_backward_grad_sync = syncs
        loss = mse(model, batch(env, step))
        model.require_backward_grad_sync = not syncs
        loss.backward()
        seen.append(gradients(model))
    model.zero_grad()
    mse(model.module, batch(env, 5)).backward()
    return seen, gradients(model)


def program_one_rank_uses_the_module(env, wrap):
    model = wrap(with_norms())
    optimizer, seen = sgd(model), []
    for step in range(2):
        update(optimizer, mse(model, batch(env, step)))
        if env.rank == 0:
            x = batch(env, 7)[0].requires_grad_()
            model.module(x).sum().backward()
            seen += [x.grad, probe(copy.deepcopy(model).module.eval())]
            optimizer.zero_grad()
    return seen, weights(model)


def program_ignored_names(env, wrap):
    model = Net()
    Stock._set_params_and_buffers_to_ignore_for_model(model, ["head.bias", "stem.bias"])
    model = wrap(model)
    model.module.stem.bias = nn.Parameter(placed(torch.zeros(WIDTH)))
    return train(env, model), weights(model)


def program_two_models(env, wrap):
    maker, judge = wrap(Net(outputs=8)), wrap(Net())
    optimizers = sgd(maker, lr=0.02), sgd(judge, lr=0.02)
    for step in range(2):
        x, y = batch(env, step)
        optimizers[1].zero_grad()
        update(optimizers[1], mse(judge, (maker(x).detach(), y)))
        update(optimizers[0], mse(judge, (maker(x), -y)))
    return weights(maker), weights(judge)


def run_out_of_data(env, model, optimizer, context):
    with context:
        for step in range(2 + env.rank % 2 * 2):
            mse(model, batch(env, step)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return weights(model), buffers(model), train(env, model, optimizer, range(2)), weights(model)


def program_join(env, wrap):
    model = wrap(with_norms())
    return run_out_of_data(env, model, sgd(model, lr=0.02), model.join())


def program_join_over_the_active_ranks(env, wrap):
    model = wrap(Net())
    context = model.join(divide_by_initial_world_size=False)
    return run_out_of_data(env, model, torch.optim.SGD(model.parameters(), lr=0.05), context)


def program_join_with_zero(env, wrap):
    model = wrap(Net())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.05)
    with Join([model, optimizer]):
        train(env, model, optimizer, range(2 + env.rank % 2))
    return weights(model)


def program_a_copy_trains(env, wrap):
    model = wrap(Net())
    train(env, model, steps=range(1))
    torch.save(model, file := io.BytesIO())
    model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    return train(env, model), weights(model)


def program_compiled_inside(env, wrap):
    torch.compiler.reset()
    model = wrap(torch.compile(Net(), backend="aot_eager"))
    return train(env, model), weights(model)


def program_compiled_outside(env, wrap):
    torch.compiler.reset()
    model = torch.compile(
        wrap(Net(lambda: Block(hidden=10_000)), bucket_cap_mb=1), backend="aot_eager"
    )
    with model.no_sync():
        mse(model, batch(env, 9)).backward()
    return train(env, model, sgd(model, lr=1e-3)), weights(model)


def program_sync_batch_norm(env, wrap):
    model = wrap(nn.SyncBatchNorm.convert_sync_batchnorm(with_norms()), device_ids=[rank_device()])
    optimizer = sgd(model, lr=0.02)
    for step in range(3):
        x, y = batch(env, step, size=4 + env.rank)
        update(optimizer, mse(model, (x.cpu(), y)))
    return weights(model), buffers(model)


def program_wrapped_again(env, wrap):
    """Over other ranks, and then without the hook."""
    model, seen = wrap(Net()), []
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    for group in None, dist.new_subgroups(1)[0], None:
        module = model.module
        del model
        gc.collect()
        model = wrap(module, process_group=group)
        (1e6 * mse(model, batch(env, 0))).backward()
        seen.append([grad / 1e6 for grad in gradients(model)])
        model.zero_grad()
    return seen


def hooked(hook):
    def program(env, wrap):
        model = wrap(Net())
        if hook is not default_hooks.bf16_compress_hook or wrap is not Stock:
            model.register_comm_hook(None, hook)
        else:  # torch takes it only beside NCCL, by its name.
            model.register_comm_hook(None, lambda state, bucket: hook(state, bucket))
        model(placed(torch.full((1, 8), 1.0 + env.rank))).sum().mul(1 + 2**-12).backward()
        return model.module.head.bias.grad.clone()

    return program


program_allreduce_hook = hooked(default_hooks.allreduce_hook)
program_fp16_hook = hooked(default_hooks.fp16_compress_hook)
program_bf16_hook = hooked(default_hooks.bf16_compress_hook)
PROGRAMS = [name.removeprefix("program_") for name in dir() if name.startswith("program_")]


def compare(name):
    results, wrapped = [], []

    def ours(*args, **kwargs):
        wrapped.append(lazyshard.DistributedDataParallel(*args, **kwargs))
        return wrapped[-1]

    for wrap in Stock, ours:
        torch.manual_seed(dist.get_rank())
        results.append(globals()[f"program_{name}"](Env(True, ""), wrap))
    assert all(isinstance(model, Stock) for model in wrapped)
    assert all(lazyshard.is_sharded(next(model.parameters())) for model in wrapped)
    assert_close(*results, rtol=2e-5, atol=2e-5)


# torch's own wrapper cannot run one of the programs on each device.
@pytest.mark.parametrize(
    ("size", "device", "transport", "name"),
    [
        pytest.param(size, device, transport, name, marks=marks)
        for size, device, transport, marks in [
            (3, "cpu", "shm", ()),
            (2, "sim", "peer", ()),
            (2, "cpu", "c10d", pytest.mark.extra),
            (3, "sim", "c10d", pytest.mark.extra),
        ]
        for name in PROGRAMS
        if name != {"cpu": "sync_batch_norm", "sim": "join_over_the_active_ranks"}[device]
    ],
)
def test_it_gives_torchs_numbers(world, size, device, transport, name):
    world(size, device).run(compare, name, transport=transport)


@on_ranks(2, ["shm"])
def test_a_steady_step_keeps_everything_sharded():
    model = lazyshard.DistributedDataParallel(with_norms(), strategy="shard_grad_op")
    optimizer = adam(model)
    train(Env(True, ""), model, optimizer)
    mse(model, batch(Env(True, ""), 0)).backward()
    tensors = [t for p in model.parameters() for t in (p, p.grad, optimizer.state[p]["exp_avg"])]
    assert all(map(lazyshard.is_sharded, tensors)) and lazyshard.stats(model).private_bytes == 0
    assert "shard_grad_op" in lazyshard.summary(model)


@on_ranks(2, ["shm"])
def test_backwards_that_average_nothing_wait_for_nobody():
    model = lazyshard.DistributedDataParallel(Net())
    if dist.get_rank() == 0:
        with model.no_sync():
            mse(model, batch(Env(True, ""), 0)).backward()
        nn.Linear(2, 2)(torch.ones(2)).sum().backward()
        assert not lazyshard.is_sharded(model.module.head.bias.grad)
    meet_outside_collectives()


@on_ranks(2, ["shm"])
def test_what_it_cannot_honour_is_refused_by_name():
    with pytest.raises(TypeError, match="unexpected keyword argument 'stratgy'.* strategy"):
        lazyshard.DistributedDataParallel(Net(), stratgy="no_shard")
    with pytest.raises(ValueError, match="device_ids can only be None or contain a single"):
        lazyshard.DistributedDataParallel(plain := Net(), device_ids=[0, 1])
    assert not any(map(lazyshard.is_sharded, plain.parameters()))
    model = lazyshard.DistributedDataParallel(plain)
    with pytest.raises(NotImplementedError, match="hook powerSGD_hook .* fp16_compress_hook"):
        model.register_comm_hook(None, powerSGD_hook.powerSGD_hook)
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(NotImplementedError, match="allreduce_hook over other ranks"):
        model.register_comm_hook(alone, default_hooks.allreduce_hook)
    with pytest.raises(NotImplementedError, match="_set_sparse_metadata"):
        model._set_sparse_metadata({})


@on_ranks(2, ["shm"])
def test_reduce_overhead_runs_without_graphs_and_warns():
    from unittest import mock

    seen = []

    def compile_fx(graph, inputs, config_patches, **_):
        seen.append(config_patches["triton.cudagraphs"])
        return graph.forward

    torch.compiler.reset()
    model = torch.compile(lazyshard.DistributedDataParallel(Net()), mode="reduce-overhead")
    with (
        mock.patch("torch._inductor.compile_fx.compile_fx", compile_fx),
        pytest.warns(UserWarning, match="without graphs"),
    ):
        train(Env(True, ""), model, steps=range(1))
    assert seen == [False]


def test_the_private_methods_that_it_replaces_are_there():
    own = {
        name for name, value in vars(lazyshard.DistributedDataParallel).items() if callable(value)
    }
    assert own - set(dir(Stock)) == {"_shard"}
