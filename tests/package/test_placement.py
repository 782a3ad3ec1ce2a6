"""Remote devices, specs, and models that start on the meta device."""

import contextlib
import pickle
import random
import tempfile

import pytest
import torch
import torch.distributed as dist
from cases.common import PROBE, Net, placed, probe, train
from checkpoint.common import from_meta, shared_folder, values
from everywhere import under
from features import options_for
from hypothesis import given, settings
from hypothesis import strategies as st
from parity import Env
from ranks import Ranks, on_ranks, rank_device
from torch import nn
from torch.distributed import rpc
from torch.distributed._shard import sharding_spec
from torch.testing import assert_close

import lazyshard
from lazyshard import ChunkShardingSpec, RemoteDevice

seeded = settings(derandomize=True, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    ("given", "parts", "printed"),
    [
        ("rank:1/cuda:0", (None, 1, "cuda:0"), "rank:1/cuda:0"),
        ("trainer0/cpu", ("trainer0", None, "cpu"), "trainer0/cpu"),
        ("rank:1", (None, 1, "cpu"), "rank:1"),
        ("Trainer0", ("Trainer0", None, "cpu"), "Trainer0"),
        ("cuda:0", (None, None, "cuda:0"), "cuda:0"),
        (torch.device("cuda", 3), (None, None, "cuda:3"), "cuda:3"),
        ("  RANK : 12 /\tCuda: 1 ", (None, 12, "cuda:1"), "rank:12/cuda:1"),
        (dist._remote_device("rank:2/cpu"), (None, 2, "cpu"), "rank:2/cpu"),
    ],
    ids=repr,
)
def test_remote_devices_parse(given, parts, printed):
    device = RemoteDevice(given)
    assert (device.worker_name, device.rank, str(device.device), str(device)) == (*parts, printed)
    assert len({device, RemoteDevice(printed), pickle.loads(pickle.dumps(device))}) == 1
    assert device != RemoteDevice("rank:7/cuda:7") and device != printed


@pytest.mark.parametrize(
    "text",
    [
        "",
        "/cpu",
        "rank:1/",
        "rank:-1/cpu",
        "rank:/cpu",
        "rank",
        "rank:x",
        "rank:1/gpu",
        "rank:1/cuda:999",
    ]
    + ["a/b/cpu", "a b", "cuda:x", "worker:1/cpu", "rank:99999999999", "rank:1/cuda:-1", "a\0b"],
)
def test_a_malformed_remote_device_shows_the_forms(text):
    with pytest.raises(ValueError, match="The forms are 'rank:1/cuda:0', 'trainer0/cpu'"):
        RemoteDevice(text)


@seeded
@given(st.text() | st.lists(st.sampled_from([*"/: -1w", "rank", "cuda", "CPU", "07"])).map("".join))
def test_any_text_is_refused_or_prints_back_as_itself(text):
    try:
        device = RemoteDevice(text)
    except ValueError as error:
        assert "The forms are" in str(error)
    else:
        assert RemoteDevice(str(device)) == device == RemoteDevice(f" {text}\t")


@under((3, "cpu", "c10d", ""), (4, "cpu", "c10d", ""), (3, "sim", "c10d", ""))
def test_random_specs_split_as_torch_chunk_does(_):
    rng, rank = random.Random(0), dist.get_rank()
    for _ in range(40):
        shape = [rng.choice([0, 1, 1, 2, 3, 5, 7, 7]) for _ in range(rng.randint(1, 4))]
        order = rng.sample(range(len(shape)), len(shape))
        whole = placed(torch.randn(shape).permute(order))
        owners = rng.sample(range(dist.get_world_size()), rng.randint(1, dist.get_world_size()))
        spec = ChunkShardingSpec(
            rng.randrange(-len(shape), len(shape)), [f"rank:{r}" for r in owners]
        )
        sharded = lazyshard.shard_tensor(whole + rank, spec)
        chunks = list(whole.chunk(len(owners), spec.dim))
        chunks += [whole.narrow(spec.dim, 0, 0)] * (len(owners) + 1 - len(chunks))
        for chunk, shard, owner in zip(chunks, spec.shards(whole.shape), owners):
            box = tuple(slice(at, at + n) for at, n in zip(shard.shard_offsets, shard.shard_sizes))
            assert whole[box].equal(chunk) and shard.placement.rank == owner
        own = chunks[owners.index(rank) if rank in owners else -1]
        assert_close(lazyshard.local_shard(sharded), own)
        assert sharded.stride() == (whole + 1).stride()
        other = lazyshard.shard_tensor(whole)
        assert_close(sharded.add_(other).mul_(whole).flip(0), (2 * whole * whole).flip(0))
        assert_close(other.add_(sharded) + 0, whole + 2 * whole * whole)


@on_ranks(2, ["c10d"], "sim")
def test_placements_name_the_device_and_torchs_spec_is_accepted():
    spec = sharding_spec.ChunkShardingSpec(dim=1, placements=["rank:1/sim:0", "rank:0/sim:0"])
    sharded = lazyshard.shard_tensor(torch.arange(6.0).view(2, 3), spec)
    assert sharded.device == rank_device()
    assert (
        lazyshard.local_shard(sharded).tolist() == [[[2], [5]], [[0, 1], [3, 4]]][dist.get_rank()]
    )
    with pytest.raises(
        ValueError, match="'weight' names the device sim:0, but the model is to be on cpu"
    ):
        lazyshard.shard(nn.Linear(2, 2), specs={"weight": spec})


@on_ranks(2, ["c10d"], "sim")
def test_a_model_may_leave_the_device_that_its_specs_name():
    specs = {"weight": ChunkShardingSpec(0, ["rank:1/cpu"])}
    model = lazyshard.shard(nn.Linear(2, 2), specs=specs).to(rank_device())
    model(placed(torch.ones(2))).sum().backward()
    assert lazyshard.local_shard(model.weight.grad).tolist() == [[1, 1]] * 2 * dist.get_rank()


@on_ranks(3, ["c10d"])
def test_a_bad_spec_is_an_error_on_every_rank():
    spec = lambda dim, *placements: ChunkShardingSpec(dim, placements)
    for specs, message in [
        (
            {"head.weight": spec(0, "rank:0", "rank:3")},
            "'head.weight' names rank 3, which is not in the group",
        ),
        (
            {"*.bias": spec(1, "rank:0")},
            "'stem.bias' has 1 dimensions, so it cannot be split on dimension 1",
        ),
        ({"heads.*": spec(0, "rank:0")}, r"'heads\.\*' in specs matches no parameter"),
        ({"head.*": spec(0, "rank:1", "rank:1/cpu")}, "gives rank 1 two chunks"),
        ({"head.*": spec(0, "trainer0/cpu")}, "the worker 'trainer0'.*Use ranks"),
        ({"head.*": spec(0, "cpu")}, "names no rank"),
    ]:
        for is_given in True, dist.get_rank() == 2:
            with pytest.raises(ValueError, match=message):
                lazyshard.shard(Net(), specs=specs if is_given else None)
    with pytest.raises(
        ValueError, match="'head.bias' is split evenly on rank 0 but split on dimension 0"
    ):
        lazyshard.shard(Net(), specs={"head.bias": spec(0, "rank:0")} if dist.get_rank() else None)


def shard_by_worker_names(store):
    rank = dist.get_rank()
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=store, _transports=["shm"], _channels=["basic"]
    )
    rpc.init_rpc(f"trainer{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    sharded = lazyshard.shard_tensor(
        torch.arange(3.0), ChunkShardingSpec(0, ["trainer1/cpu", "trainer0"])
    )
    rpc.shutdown()
    return lazyshard.local_shard(sharded).tolist()


@pytest.mark.skipif(not rpc.is_available(), reason="this torch has no RPC")
def test_worker_names_resolve_through_the_rpc_agent():
    with Ranks(2) as ranks, tempfile.TemporaryDirectory() as folder:
        assert ranks.run(shard_by_worker_names, f"file://{folder}/store") == [[2], [0, 1]]


def everything():
    model = nn.Sequential(
        nn.Embedding(9, 6, padding_idx=1), nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 9)
    )
    model[3].weight = model[0].weight
    model.extend([nn.LSTM(9, 2), nn.Embedding(3, 2, sparse=True)])
    return model


def initialize(model, seed):
    torch.manual_seed(seed)
    for module in model:
        module.reset_parameters()
    for part in model[1].weight.chunk(3):
        nn.init.orthogonal_(part)


@under()
def test_a_model_from_meta_is_initialized_as_the_unsharded_one(features):
    plain = placed(everything())
    options = options_for(features, plain)
    options.get("specs", {}).pop("5.weight", None)
    model = from_meta(everything, **options)
    assert model[3].weight is model[0].weight and lazyshard.stats(model).gathers == 0
    initialize(model, 3), initialize(plain, 3)
    assert_close(values(model), values(plain), rtol=0, atol=0)


@on_ranks(3, ["c10d"])
def test_every_initializer_fills_a_parameter_from_meta():
    init = nn.init
    fills = [init.uniform_, init.normal_, init.trunc_normal_, init.ones_, init.zeros_, init.eye_]
    fills += [init.orthogonal_, init.kaiming_normal_, lambda p: init.sparse_(p, 0.4)]
    fills += [lambda p: init.dirac_(p[..., None]), lambda p: setattr(p, "data", torch.rand(5, 7))]
    build = lambda: nn.ParameterList(torch.empty(5, 7) for _ in fills)
    models = from_meta(build), build()
    for model in models:
        torch.manual_seed(0)
        for fill, p in zip(fills, model):
            fill(p)
    assert_close(*map(values, models), rtol=0, atol=0)


@under((4, "cpu", "c10d", "hybrid"), (2, "cpu", "shm", "no_shard"))
def test_replicas_from_meta_agree_whatever_their_seeds(features):
    model = from_meta(Net, **options_for(features, Net()))
    torch.manual_seed(dist.get_rank())
    model.apply(lambda module: getattr(module, "reset_parameters", lambda: None)())
    train(Env(True, ""), model)
    dist.all_gather_object(outputs := [None] * dist.get_world_size(), probe(model).tolist())
    assert all(output == outputs[0] for output in outputs)


@on_ranks(3)
def test_rank_0_may_hold_the_values_that_the_others_left_on_meta():
    plain = everything()
    torch.manual_seed(0)
    with torch.device("meta") if dist.get_rank() else contextlib.nullcontext():
        model = everything()
    assert_close(values(lazyshard.shard(model, device="cpu")), values(plain), rtol=0, atol=0)


@on_ranks(2)
def test_what_was_never_filled_cannot_be_read():
    model = from_meta(lambda: nn.Linear(8, 6))
    weight = model.weight.detach()
    reads = [weight.sum, weight.norm, weight.tolist, lambda: weight.mul_(2), lambda: model(PROBE)]
    reads += [lambda: lazyshard.local_shard(weight), lambda: lazyshard.gathered(model).__enter__()]
    model.bias.data.zero_()
    for filled_rows in 0, 4:
        weight[:filled_rows].normal_().mul_(2)
        for read in reads:
            with pytest.raises(
                RuntimeError,
                match="'weight', which was on the meta device and has never been filled",
            ):
                read()
    with (
        shared_folder() as folder,
        pytest.raises(RuntimeError, match="save failed .*'weight'.* never been filled"),
    ):
        lazyshard.save(folder, model)
    weight[4:] = 1
    assert model(PROBE).isfinite().all()


@on_ranks(2)
def test_non_persistent_buffers_survive_or_are_named():
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(8, 2)
            self.register_buffer("real", torch.full((2,), 3.0, device="cpu"), persistent=False)
            self.register_buffer("lost", torch.ones(2), persistent=False)

        def forward(self, x):
            return super().forward(x) * self.real * self.lost

    plain = Scaled()
    for fill in lambda m: m.lost.data.fill_(1), lambda m: setattr(m, "lost", torch.ones(2)):
        model = from_meta(Scaled)
        model.load_state_dict(plain.state_dict())
        with pytest.raises(
            RuntimeError, match="'lost' came from the meta device and has never been filled"
        ):
            model(PROBE)
        fill(model)
        assert_close(model(PROBE), plain(PROBE))
