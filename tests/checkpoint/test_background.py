"""A background save holds the values of its call, and its failure is never lost."""

import contextlib
import io
import itertools
import os
import signal
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from cases.common import Net, adam
from everywhere import under
from features import options_for
from launch import run
from ranks import Ranks, on_ranks, rank_device
from torch import nn
from torch.testing import assert_close

import lazyshard
from checkpoint.common import shared_folder, state_of, train_alike
from lazyshard._checkpoint import progress
from lazyshard._checkpoint.snapshot import Snapshot

pytestmark = pytest.mark.core


@contextlib.contextmanager
def disk_held_up():
    """Nothing is written until the body ends."""
    go, write = threading.Event(), Snapshot.write
    with mock.patch.object(Snapshot, "write", lambda *args: go.wait() and write(*args)):
        try:
            yield go
        finally:
            go.set()


def fresh(features=()):
    model = Net()
    model.register_buffer("count", torch.zeros(2))
    model = lazyshard.shard(model, device=rank_device(), **options_for(features, model))
    return model, adam(model)


def edit_summoned(model):
    with lazyshard.summon_full_params(model):
        model.head.weight.add_(1)


CHANGES = {
    "a write": lambda model: model.head.weight.mul_(2),
    "a lone write": lambda model: dist.get_rank() == 0 and model.head.weight.mul_(2),
    "a local edit": lambda model: lazyshard.local_shard(model.head.weight).add_(1),
    "an assignment": lambda model: setattr(model.head.bias, "data", model.head.bias + 1),
    "a state dict": lambda model: model.load_state_dict(Net().state_dict(), strict=False),
    "a summon": edit_summoned,
    "a buffer": lambda model: model.count.add_(1),
    "unshard": lambda model: lazyshard.unshard(model).head.weight.zero_(),
}


@under(
    (3, "cpu", "shm", ""),
    (3, "cpu", "c10d", "specs"),
    (4, "cpu", "c10d", "hybrid"),
    (2, "sim", "peer", ""),
    (2, "sim", "c10d", ""),
)
def test_it_holds_the_values_of_the_call_whatever_follows(features):
    with shared_folder() as folder:
        for name, change in CHANGES.items():
            model, optimizer = fresh(features)
            train_alike(model, optimizer, range(1))
            expected = state_of(model, optimizer)
            with disk_held_up():
                future = lazyshard.save(folder, model, optimizer, background=True)
                with torch.no_grad():
                    change(model)
                optimizer.param_groups[0]["lr"] *= 2
                if name not in ("unshard", "a lone write"):
                    train_alike(model, optimizer, range(2))
                assert not future.done()
            assert future.result() is None
            lazyshard.load(folder, *(resumed := fresh()))
            assert_close(state_of(*resumed), expected, rtol=0, atol=0, msg=name)


@on_ranks(2)
def test_an_older_alias_a_compiled_step_or_a_dropped_model_changes_nothing():
    model, optimizer = fresh()
    train_alike(model, optimizer, range(1))
    alias, expected = lazyshard.local_shard(model.head.bias), state_of(model, optimizer)
    with shared_folder() as folder:
        with disk_held_up():
            lazyshard.save(folder, model, optimizer, background=True)
            alias.detach().add_(1)
            del alias
            optimizer.step = torch.compile(optimizer.step, backend="eager")
            train_alike(model, optimizer, range(2))
            del model, optimizer
            train_alike(*fresh(), range(2))
        lazyshard.load(folder, *(resumed := fresh()))  # It waits for the save.
        assert_close(state_of(*resumed), expected, rtol=0, atol=0)


@on_ranks(2)
def test_a_gradient_that_goes_on_accumulating():
    model = lazyshard.shard(nn.Linear(3, 3))
    backward = lambda: model(torch.ones(3)).sum().backward()
    backward()
    with shared_folder() as folder:
        with disk_held_up():
            lazyshard.save(folder, model, extra={"grad": model.weight.grad}, background=True)
            backward()
        lazyshard.load(folder, model, extra=(extra := {"grad": None}))
    assert extra["grad"].unique().tolist() == [1]


@on_ranks(2, ["shm"])
def test_what_has_reached_the_disk_is_not_kept():
    model, held = lazyshard.shard(nn.Sequential(*(nn.Linear(64, 64) for _ in range(8)))), []
    save = torch.save

    def count_then_save(value, *args):
        if isinstance(value, torch.Tensor):
            held.append(value.untyped_storage())
            assert sum(storage.nbytes() for storage in held) == value.nbytes
        save(value, *args)

    with shared_folder() as folder, mock.patch("torch.save", count_then_save):
        lazyshard.save(folder, model, background=True).result()
    assert len(held) == 16


def failing_on(rank):
    error = OSError(28, "No space left on device")
    write = mock.Mock(side_effect=error) if dist.get_rank() == rank else Snapshot.write
    return mock.patch.object(Snapshot, "write", write)


def fail_in_background(folder, model):
    with failing_on(1):
        future = lazyshard.save(folder, model, background=True)
        while not future.done():
            time.sleep(0.01)
    return future


@on_ranks(3, ["shm"])
def test_a_failure_reaches_the_future_or_else_the_next_save():
    for model in fresh()[0], Net():
        check_failures(model)


def check_failures(model):
    cause = "on rank 1: cannot write to .*No space left.*as it was"
    with shared_folder() as folder:
        lazyshard.save(folder, model)
        files = sorted(folder.iterdir())
        future = fail_in_background(folder, model)
        with pytest.raises(OSError, match=cause):
            future.result()
        future = fail_in_background(folder, model)
        assert dist.get_rank() != 2 or future.exception()  # One rank's look is enough.
        fail_in_background(folder, model)
        with pytest.raises(OSError, match=f"the last background save failed.*{cause}"):
            lazyshard.save(folder, model)
        dist.barrier()
        assert sorted(folder.iterdir()) == files
        dist.barrier()
        lazyshard.save(folder, model)


@on_ranks(2, ["c10d"])
def test_saves_follow_each_other_and_a_plain_model_is_copied():
    for model in fresh()[0], Net():
        with shared_folder() as folder, torch.no_grad():
            futures = []
            for value in range(3):
                model.head.bias.fill_(value)
                futures.append(lazyshard.save(folder / str(value), model, background=True))
                assert all(future.done() for future in futures[:-1])
            model.head.bias.fill_(7)
            for value in range(3):
                lazyshard.load(folder / str(value), model)
                assert model.head.bias.unique().tolist() == [value]


@on_ranks(2, ["shm"])
def test_the_ranks_must_agree_on_it_and_bad_input_raises_at_once():
    model = fresh()[0]
    with shared_folder() as folder:
        with pytest.raises(ValueError, match="on rank 1: it has .*background=True, but the first"):
            lazyshard.save(folder, model, background=dist.get_rank() == 1)
        model.head.bias.data.add_(dist.get_rank())
        with pytest.raises(ValueError, match="different values of 'head.bias'"):
            lazyshard.save(folder, model, background=True)


EXIT = """
import sys, time, torch, lazyshard
from lazyshard._checkpoint.snapshot import Snapshot
write = Snapshot.write
Snapshot.write = lambda *args: time.sleep(0.5) or write(*args)
model = lazyshard.shard(torch.nn.Linear(3, 3))
torch.nn.init.ones_(model.bias)
lazyshard.save(sys.argv[1], model, background=True)
"""


def test_the_exit_waits_for_it_and_fails_with_it(tmp_path):
    run(sys.executable, "-c", EXIT, tmp_path)
    lazyshard.load(tmp_path, model := nn.Linear(3, 3))
    assert model.bias.tolist() == [1, 1, 1]
    with pytest.raises(AssertionError, match="on rank 0: cannot write.*the last background save"):
        run(sys.executable, "-c", EXIT, tmp_path / "lazyshard.json" / "inside")


def die_while_saving(folder):
    model = fresh()[0]
    with disk_held_up() as go:
        future = lazyshard.save(folder, model, background=True)
        dist.barrier()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        go.set()
        with pytest.raises(dist.DistError, match="rank 1 exited or was killed"):
            future.result()


def test_a_dead_rank_reaches_the_future(tmp_path):
    with Ranks(2) as ranks:
        ranks.run(die_while_saving, tmp_path, survivors=[0])


@on_ranks(2, ["shm"])
def test_long_saves_and_loads_show_progress_on_the_first_rank_alone():
    model, flush = fresh()[0], os.fsync
    slow = mock.patch("os.fsync", lambda file: time.sleep(0.1) or flush(file))
    hook = lambda *_: time.sleep(0.1)
    model.register_load_state_dict_post_hook(hook)
    with shared_folder() as folder, slow:
        calls = {
            "saving": [
                lambda: lazyshard.save(folder, model),
                lambda: lazyshard.save(folder, model, background=True).result(),
            ],
            "loading": [lambda: lazyshard.load(folder, model)],
        }
        for delay, (doing, runs) in itertools.product([0.01, 600], calls.items()):
            for call in runs:
                with (
                    mock.patch.object(progress, "DELAY", delay),
                    contextlib.redirect_stderr(text := io.StringIO()),
                ):
                    call()
                if delay < 1 and dist.get_rank() == 0:
                    assert f"{doing} {folder}" in text.getvalue() and "100%" in text.getvalue()
                else:
                    assert not text.getvalue()
