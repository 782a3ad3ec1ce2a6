"""Training continues as if it had never stopped."""

import copy
import functools
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from cases.common import Net, adam
from features import options_for
from ranks import on_ranks
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close

import lazyshard
from checkpoint.common import shared_folder, train_alike, values


def build(seed=0):
    torch.manual_seed(seed)
    model = Net(depth=3)
    model.blocks[2].up.weight = model.blocks[0].up.weight
    model.temperature = nn.Parameter(torch.ones((), device=model.head.bias.device))
    model.nothing = nn.Parameter(torch.ones(0, 3, device=model.head.bias.device))
    model.register_buffer("seen", torch.randint(99, (3,)).to(model.head.bias.device))
    return model


def grouped_adam(model, lr=0.02):
    groups = [
        [p for p in model.parameters() if (p.dim() == 2) == is_matrix]
        for is_matrix in (True, False)
    ]
    return torch.optim.AdamW(
        [{"params": groups[0]}, {"params": groups[1], "lr": lr / 2}], lr=lr, eps=1e-3
    )


def sharded(model, features):
    return model if features is None else lazyshard.shard(model, **options_for(features, model))


def never_stopped():
    model = build()
    train_alike(model, grouped_adam(model), range(4))
    return values(model)


def first_half(path, features):
    model = sharded(build(), features)
    optimizer = grouped_adam(model)
    train_alike(model, optimizer, range(2))
    gathers = lazyshard.stats(model).gathers
    lazyshard.save(path, model, optimizer)
    assert lazyshard.stats(model).gathers == gathers


def second_half(path, features):
    model = sharded(build(seed=1), features)
    optimizer = grouped_adam(model, lr=5)
    lazyshard.load(path, model, optimizer)
    assert lazyshard.stats(model).gathers == 0
    assert lazyshard.is_sharded(optimizer.state[model.head.weight]["exp_avg"]) == (
        features is not None
    )
    train_alike(model, optimizer, range(2, 4))
    assert_close(values(model), never_stopped())


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        ((3, "cpu", ()), (2, "cpu", ())),
        ((2, "cpu", ()), (3, "cpu", ("specs",))),
        ((3, "cpu", ("specs",)), (1, "cpu", None)),
        ((2, "cpu", None), (4, "cpu", ("hybrid",))),
        ((4, "cpu", ("hybrid", "specs")), (3, "cpu", ("no_shard",))),
        ((3, "cpu", ("no_shard",)), (4, "cpu", ("shard_grad_op",))),
        ((3, "sim", ("offload", "specs")), (4, "sim", ("hybrid",))),
        ((3, "sim", ()), (3, "sim", ("offload",))),
    ],
    ids=str,
)
def test_resumes_at_another_size_or_layout(world, saver, loader, tmp_path):
    world(*saver[:2]).run(first_half, tmp_path / "step 2", saver[2], transport="auto")
    world(*loader[:2]).run(second_half, tmp_path / "step 2", loader[2])


@on_ranks(2)
def test_every_optimizer_resumes_into_a_fresh_or_used_one():
    optim = torch.optim
    makers = [
        functools.partial(optim.SGD, lr=0.05, momentum=0.9),
        optim.SGD,
        optim.Adafactor,
        optim.Rprop,
    ]
    makers += [optim.NAdam, functools.partial(optim.Adam, fused=True, amsgrad=True), optim.Adagrad]
    with shared_folder() as folder:
        for make in makers:
            model, other = lazyshard.shard(Net()), lazyshard.shard(Net())
            optimizer, others = make(model.parameters()), make(other.parameters())
            train_alike(model, optimizer, range(2))
            lazyshard.save(folder, model, optimizer)
            train_alike(model, optimizer, range(2, 4))
            for _ in range(2):
                lazyshard.load(folder, other, others)
                train_alike(other, others, range(2, 4))
                assert_close(values(other), values(model), rtol=0, atol=0)


class Wrapper(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


@on_ranks(2, ["c10d"])
def test_wrappers_leave_no_trace_in_keys():
    def checkpointed(model, *indices):
        for index in indices:
            model.blocks[index] = checkpoint_wrapper(model.blocks[index])
        return model

    forms = [
        lambda model: model,
        lambda model: checkpointed(model, 0, 2),
        lambda model: Wrapper(checkpointed(model, 1)),
        lambda model: torch.compile(checkpointed(model, 0, 1), backend="eager"),
    ]
    spec = lazyshard.ChunkShardingSpec(1, ["rank:1", "rank:0"])
    names = "blocks.1.down.weight", "module.blocks.1._checkpoint_wrapped_module.down.weight"
    with shared_folder() as folder, torch.compiler.set_stance("force_eager"):
        for index, form in enumerate(forms):
            bare = build()
            down = bare.blocks[1].down.weight
            model = lazyshard.shard(form(bare), specs={names[index % 2]: spec})
            assert lazyshard.local_shard(down).shape == (16, 12)
            optimizer = grouped_adam(model)
            train_alike(model, optimizer, range(2))
            lazyshard.save(folder, model, optimizer)
            keys = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
            assert {f"model.{name}" for name in build().state_dict()} <= keys.keys()
            assert "optimizer.state.blocks.1.down.weight.exp_avg" in keys
            resumed = lazyshard.shard(forms[index - 1](build(seed=1)))
            lazyshard.load(folder, resumed, optimizer := grouped_adam(resumed))
            train_alike(resumed, optimizer, range(2, 4))
            assert_close(values(resumed), never_stopped())


def under_fsdp2(model):
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))


def dcp_load(folder, model, optimizer):
    dcp.load(state := state_of(model, optimizer), checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


@on_ranks(3, ["c10d"])
def test_fsdp2_checkpoints_load_here_and_ours_there():
    plain = Net()
    fsdp, ours = under_fsdp2(copy.deepcopy(plain)), lazyshard.shard(Net())
    train_alike(plain, adam(plain), range(6))
    with shared_folder() as folder:
        train_alike(fsdp, optimizer := adam(fsdp), range(2))
        weights, state = get_state_dict(fsdp, optimizer)
        dcp.save({"app": {"model": weights, "optim": state}}, checkpoint_id=folder)
        lazyshard.load(folder, ours, optimizer := adam(ours))
        train_alike(ours, optimizer, range(2, 4))
        lazyshard.save(folder, ours, optimizer)
        fsdp = under_fsdp2(Net())
        dcp_load(folder, fsdp, optimizer := adam(fsdp))
        train_alike(fsdp, optimizer, range(4, 6))
    assert_close([p.full_tensor() for p in fsdp.parameters()], list(plain.parameters()))


@on_ranks(3)
def test_distributed_checkpoint_takes_the_shards_directly():
    def in_background(state, **options):
        future = dcp.async_save(state, **options)
        model.head.weight.data.add_(1)  # After the snapshot.
        future.result()

    savers = [
        lambda state, folder: dcp.save(state, checkpoint_id=folder),
        lambda state, folder: in_background(state, checkpoint_id=folder),
        lambda state, folder: in_background(state, storage_writer=dcp.FileSystemWriter(folder)),
    ]
    for save, features in zip(savers, [(), ("specs",), ()]):
        model, resumed = sharded(Net(), features), lazyshard.shard(Net())
        train_alike(model, optimizer := adam(model), range(2))
        twin, twins_optimizer = copy.deepcopy((model, optimizer))
        gathers = lazyshard.stats(model).gathers
        resumed(torch.ones(8))  # What this leaves in the window must not be used again.
        before = lazyshard.stats(resumed).gathers
        with shared_folder() as folder:
            save(state_of(model, optimizer), folder)
            dcp_load(folder, resumed, optimizer := adam(resumed))
        assert (lazyshard.stats(model).gathers, lazyshard.stats(resumed).gathers) == (
            gathers,
            before,
        )
        train_alike(resumed, optimizer, range(2, 4))
        train_alike(twin, twins_optimizer, range(2, 4))
        assert_close(values(resumed), values(twin))


@on_ranks(2, ["c10d"])
def test_a_stager_may_pickle_the_state():
    class Pickling(dcp.staging.BlockingAsyncStager):
        def stage(self, state):
            return pickle.loads(pickle.dumps(state))

    model, plain = lazyshard.shard(Net()), Net()
    with shared_folder() as folder:
        dcp.async_save(model.state_dict(), checkpoint_id=folder, async_stager=Pickling()).result()
        dcp.load(plain.state_dict(), checkpoint_id=folder)
    assert_close(values(plain), values(model))


@on_ranks(2, ["c10d"])
def test_one_rank_alone_saves_whole_tensors_through_dcp():
    model, plain = lazyshard.shard(Net()), Net()
    with shared_folder() as folder:
        for save in dcp.save, lambda *args, **kwargs: dcp.async_save(*args, **kwargs).result():
            model.head.weight.data.add_(1)
            if dist.get_rank() == 1:
                save(model.state_dict(), checkpoint_id=folder, no_dist=True)
                lazyshard.load(folder, plain)
                assert_close(values(plain), values(model))
