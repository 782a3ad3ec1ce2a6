"""With `extra`, a job resumes bit for bit."""

import json
import os
import pickle
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from everywhere import under
from features import options_for
from hypothesis import given, settings
from hypothesis import strategies as st
from ranks import on_ranks, rank_device
from torch import nn
from torch.testing import assert_close

import lazyshard
from checkpoint.common import on_first_rank, shared_folder, state_of, values
from lazyshard._checkpoint.pickles import digest_of

pytestmark = pytest.mark.core


class Batches:
    """A data loader's state: each rank's own."""

    def __init__(self, seed):
        self.generator, self.count = torch.Generator().manual_seed(seed), 0

    def __next__(self):
        self.count += 1
        noise = random.random() + np.random.rand() + torch.rand(()).item()
        return (torch.randn(6, 5, generator=self.generator) + noise).to(rank_device())

    def state_dict(self):
        return {"generator": self.generator.get_state(), "count": self.count}

    def load_state_dict(self, state):
        self.generator.set_state(state["generator"])
        self.count = state["count"]


class Average:
    """Neither a module nor an optimizer, and its tensors are sharded."""

    def __init__(self, model):
        self.parameters = list(model.parameters())
        with lazyshard.collective(), torch.no_grad():
            self.shadows = [p * 1 for p in self.parameters]

    def update(self):
        with lazyshard.collective(), torch.no_grad():
            torch._foreach_lerp_(self.shadows, self.parameters, 0.5)

    def state_dict(self):
        return {"shadows": tuple(self.shadows), "rate": torch.tensor(0.5)}

    def load_state_dict(self, state):
        self.shadows = list(state["shadows"])


class Job:
    def __init__(self, seed, features=()):
        def sharded(*layers):
            model = nn.Sequential(*layers)
            return lazyshard.shard(model, device=rank_device(), **options_for(features, model))

        torch.manual_seed(seed)
        self.model = sharded(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Linear(7, 5))
        self.critic = sharded(nn.Linear(5, 3))
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.01)
        for seed_with in torch.manual_seed, random.seed, np.random.seed:
            seed_with(seed + dist.get_rank())
        rate = lambda step: np.cos(step / 9)
        self.extra = {
            "critic": self.critic,
            "its optimizer": torch.optim.SGD(self.critic.parameters(), lr=0.1, momentum=0.9),
            "scheduler": torch.optim.lr_scheduler.LambdaLR(self.optimizer, rate),
            "scaler": torch.amp.GradScaler(rank_device().type, growth_interval=2, init_scale=4.0),
            "average": Average(self.model),
            "batches": Batches(seed + dist.get_rank()),
            "step": 0,
            "log.of losses": {"all": [], "last": torch.zeros((), device=rank_device())},
        }

    def train(self, steps):
        extra, optimizers = self.extra, (self.optimizer, self.extra["its optimizer"])
        for _ in range(steps):
            loss = self.critic(self.model(next(extra["batches"]))).square().mean()
            extra["scaler"].scale(loss).backward()
            for optimizer in optimizers:
                extra["scaler"].step(optimizer)
                optimizer.zero_grad()
            extra["scaler"].update(), extra["scheduler"].step(), extra["average"].update()
            extra["step"] += 1
            extra["log.of losses"]["all"].append(loss.item())
            extra["log.of losses"]["last"] += loss.detach()
        return self

    def shared(self):
        """What is the same on every rank."""
        extra = self.extra
        shadows = [lazyshard.full_tensor(t).cpu() for t in extra["average"].shadows]
        numbers = extra["step"], extra["scaler"].get_scale(), extra["scheduler"].last_epoch
        return state_of(self.critic, extra["its optimizer"]), shadows, numbers

    def own(self):
        return state_of(self.model, self.optimizer), self.extra["log.of losses"]


@under(
    (3, "cpu", "shm", ""),
    (4, "cpu", "c10d", "hybrid+specs"),
    (2, "cpu", "c10d", "no_shard"),
    (2, "sim", "peer", ""),
)
def test_a_job_resumes_bit_for_bit(features):
    for background in False, True:
        job = Job(0, features).train(3)
        with shared_folder() as folder:
            lazyshard.save(folder, job.model, job.optimizer, extra=job.extra, background=background)
            job.train(2)
            resumed = Job(50, features)
            lazyshard.load(folder, resumed.model, resumed.optimizer, extra=resumed.extra)
        resumed.train(2)
        assert_close((resumed.shared(), resumed.own()), (job.shared(), job.own()), rtol=0, atol=0)
        momenta = [s["momentum_buffer"] for s in resumed.extra["its optimizer"].state.values()]
        assert all(map(lazyshard.is_sharded, [*momenta, *resumed.extra["average"].shadows]))


def save_a_job(folder):
    job = Job(0).train(3)
    lazyshard.save(folder, job.model, job.optimizer, extra=job.extra)
    return job.shared(), values(job.model)


def load_at_another_size(folder, expected):
    job = Job(50)
    before = torch.get_rng_state()
    with pytest.warns(UserWarning, match="'batches', 'log.of losses', the random state. Each rank"):
        lazyshard.load(folder, job.model, job.optimizer, extra=job.extra)
    assert_close((job.shared(), values(job.model)), expected, rtol=0, atol=0)
    assert job.extra["batches"].count == 0 and torch.get_rng_state().equal(before)
    job.train(1)


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2)])
def test_at_another_size_what_differed_is_left_and_named(world, tmp_path, before, after):
    expected = world(before).run(save_a_job, tmp_path)[0]
    world(after).run(load_at_another_size, tmp_path, expected)


def test_a_load_without_extra_and_dcp_both_pass_over_it(world, tmp_path):
    _, expected = world(2).run(save_a_job, tmp_path)[0]
    layers = nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(), nn.Linear(7, 5)
    model, before = nn.Sequential(*layers), torch.get_rng_state()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load({"model": model}, checkpoint_id=tmp_path)
    assert_close(values(model), expected, rtol=0, atol=0)
    nn.init.zeros_(model[0].weight)
    lazyshard.load(tmp_path, model, torch.optim.AdamW(model.parameters()))
    assert_close(values(model), expected, rtol=0, atol=0)
    assert torch.get_rng_state().equal(before)


@on_ranks(2, ["shm"])
def test_entries_that_alias_the_model_or_that_an_optimizer_holds():
    def start(seed):
        torch.manual_seed(seed)
        model, alpha = lazyshard.shard(nn.Linear(3, 3)), nn.Parameter(torch.randn(2))
        extra = {"alpha": alpha, "its optimizer": torch.optim.Adam([alpha])}
        return model, extra | {"best": model.state_dict(), "arrays": None, "sparse": None}

    (model, extra), (resumed, again) = start(0), start(1)
    extra["best"], alpha = start(2)[0].state_dict(), again["alpha"]
    extra["sparse"] = torch.eye(2).to_sparse()
    extra["arrays"] = [np.arange(6, dtype="u2").reshape(2, 3), np.zeros((0, 2)), np.float32(0.1)]
    with shared_folder() as folder:
        lazyshard.save(folder, model, extra=extra)
        lazyshard.load(folder, resumed, extra=again)
    assert again["alpha"] is alpha and repr(again["arrays"]) == repr(extra["arrays"])
    for name in "alpha", "best", "sparse":
        assert_close(again[name], extra[name], rtol=0, atol=0)
    assert_close(values(resumed), values(model), rtol=0, atol=0)


@on_ranks(2, ["shm"])
def test_a_rank_gets_no_state_that_it_never_had():
    def start():
        model = nn.Linear(3, 3)
        return lazyshard.shard(model, ignore=[model.bias]), torch.optim.Adam(model.parameters())

    model, optimizer = start()
    model.bias.grad = torch.ones(3) if dist.get_rank() == 0 else None
    optimizer.step()
    with shared_folder() as folder:
        lazyshard.save(folder, model, optimizer, extra={})
        lazyshard.load(folder, *(resumed := start()), extra={})
    assert len(resumed[1].state) == len(optimizer.state) == 1 - dist.get_rank()
    assert_close(state_of(*resumed), state_of(model, optimizer), rtol=0, atol=0)


def load_from_one_rank(folder):
    torch.manual_seed(dist.get_rank())
    critic = lazyshard.shard(nn.Linear(2, 2))
    before, optimizer = torch.get_rng_state(), torch.optim.Adam(critic.parameters())
    with pytest.warns(UserWarning, match="the random state"):
        lazyshard.load(folder, nn.Identity(), extra={"critic": critic, "its": optimizer})
    assert torch.get_rng_state().equal(before)
    assert lazyshard.is_sharded(optimizer.state[critic.weight]["exp_avg"])


def test_from_a_plain_job_of_one_rank(world, tmp_path):
    optimizer = torch.optim.Adam((critic := nn.Linear(2, 2)).parameters())
    critic(torch.ones(2)).sum().backward(), optimizer.step()
    lazyshard.save(tmp_path, nn.Identity(), extra={"critic": critic, "its": optimizer})
    world(2).run(load_from_one_rank, tmp_path)


def test_another_writers_keys_load_from_a_folder_that_was_ours(tmp_path):
    lazyshard.save(tmp_path, model := nn.Linear(2, 2))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save({"app": (other := nn.Linear(2, 2)).state_dict()}, checkpoint_id=tmp_path)
    lazyshard.load(tmp_path, model)
    assert_close(values(model), values(other), rtol=0, atol=0)


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@on_ranks(2, ["shm"])
def test_what_does_not_fit_is_refused_by_name_and_changes_nothing():
    job, other = Job(0).train(1), Job(50)
    save = lambda extra: lazyshard.save(folder, job.model, job.optimizer, extra=extra)
    load = lambda extra: lazyshard.load(folder, other.model, other.optimizer, extra=extra)
    before = other.shared(), other.own()
    with shared_folder() as folder:
        save(job.extra)
        for extra, message in [
            ({"x": [Touching(folder)]}, "'extra.x.value' holds"),
            ({"x": np.array([None])}, "'extra.x.value' holds numpy"),
            ({"x": (lambda: 0) if dist.get_rank() else 0}, "on rank 1: 'extra.x.value' cannot be"),
            ({str(dist.get_rank()): 0}, r"on rank 1: it has extra=\['1'\]"),
            ({"x": job.extra["its optimizer"]}, "or the other modules in `extra`"),
        ]:
            with pytest.raises(ValueError, match=message):
                save(extra)
        for extra, message in [
            (other.extra | {"epoch": 0}, "has no 'epoch' in its `extra`"),
            ({"critic": 0}, "'critic' is a int in `extra`, but .* as a model"),
            ({"critic": nn.Sequential(nn.Linear(5, 4))}, r"'0.weight' is \[3, 5\] in .*critic"),
            ({"step": 0} if dist.get_rank() else {}, "the same names"),
        ]:
            with pytest.raises(ValueError, match=f"{message}.*Nothing has been changed"):
                load(extra)
        with pytest.raises(TypeError, match="a dict with names"):
            save([1])
        assert_close((other.shared(), other.own()), before, rtol=0, atol=0)
        job.critic[0].bias.data.add_(dist.get_rank())
        with pytest.raises(ValueError, match="different values of '0.bias'"):
            save(job.extra)
        load(extra := {"step": None})
        assert extra == {"step": 1}
        on_first_rank(lambda: torch.save(other.model.state_dict(), folder / "weights.pt"))
        with pytest.raises(ValueError, match="load it without `extra`"):
            lazyshard.load(folder / "weights.pt", other.model, extra={})


def test_loading_runs_no_code_from_the_files(tmp_path):
    model, trace = nn.Linear(2, 2), tmp_path / "trace"
    optimizer = torch.optim.SGD(model.parameters())
    for name in "extra", "optimizer", "index":
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            state["extra"] = {"x": {"kind": "value", "value": 0}}
            if name == "extra":
                state["extra"]["x"]["value"] = Touching(trace)
            elif name == "optimizer":
                state["optimizer"]["param_groups"][0]["lr"] = Touching(trace)
            dcp.save(state, checkpoint_id=(folder := tmp_path / name))
        (folder / "lazyshard.json").write_text(json.dumps({"format": 1}))
        if name == "index":
            Path(folder, ".metadata").write_bytes(pickle.dumps(Touching(trace)))
        with pytest.raises(ValueError, match="damaged" if name == "index" else "does not read"):
            lazyshard.load(folder, model, optimizer, extra={"x": None})
        assert not trace.exists()


class Setting:
    value = 3


def test_an_object_in_the_optimizer_still_loads_without_extra(tmp_path):
    model = nn.Linear(2, 2)
    lazyshard.save(tmp_path, model, torch.optim.SGD([{"params": model.bias, "own": Setting()}]))
    lazyshard.load(tmp_path, model, optimizer := torch.optim.SGD([model.bias]))
    assert isinstance(optimizer.param_groups[0]["own"], Setting)


plain_values = st.recursive(
    st.none()
    | st.integers(-(2**40), 2**40)
    | st.floats(allow_nan=False)
    | st.text("ab.é", max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.integers(0, 2) | st.text("a.", max_size=2), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None, max_examples=25)
@given(plain_values, plain_values)
def test_plain_values_come_back_as_they_were(tmp_path_factory, value, other):
    folder, model = tmp_path_factory.mktemp("values"), nn.Identity()
    lazyshard.save(folder, model, extra={"x": value})
    lazyshard.load(folder, model, extra=(extra := {"x": other}))
    assert repr(extra["x"]) == repr(value)
    assert (digest_of(extra["x"]) == digest_of(other)) == (repr(value) == repr(other))
