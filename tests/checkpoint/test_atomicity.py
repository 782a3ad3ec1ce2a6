"""Whatever happens during a save, a whole checkpoint is at that path."""

import contextlib
import itertools
import os
import resource
import shutil
import signal
import sys

import pytest
import torch
import torch.distributed as dist
from ranks import Ranks, on_ranks
from torch import nn

import lazyshard
from checkpoint.common import shared_folder


def filled_with(value):
    model = nn.Linear(40, 50)
    nn.init.constant_(model.weight, value), nn.init.constant_(model.bias, value)
    return model


def value_in(path):
    lazyshard.load(path, model := filled_with(-1))
    (value,) = nn.utils.parameters_to_vector(model.parameters()).unique().tolist()
    return value


def before_each_change_to_files(action):
    """Returns a function that stops it."""
    changes, state = {"os.rename", "os.remove", "os.mkdir", "os.rmdir"}, {"on": True}

    def audit(event, args):
        if state["on"] and (event in changes or (event == "open" and "w" in str(args[1]))):
            state["on"] = False
            action()
            state["on"] = True

    sys.addaudithook(audit)
    return lambda: state.update(on=False)


def save_with_snapshots(folder):
    """A killed rank leaves the folder as it was at that moment, so copies of it stand for kills."""
    model, counter = lazyshard.shard(filled_with(1)), itertools.count()
    lazyshard.save(folder / "live", model)
    model.load_state_dict(filled_with(2).state_dict())
    copy = lambda: shutil.copytree(folder / "live", folder / f"at {next(counter):03}")
    stop = before_each_change_to_files(copy if dist.get_rank() == 0 else lambda: None)
    lazyshard.save(folder / "live", model)
    stop()


def test_the_folder_holds_the_old_or_the_new_at_every_moment(tmp_path):
    with Ranks(1) as ranks:
        ranks.run(save_with_snapshots, tmp_path)
    seen = [value_in(folder) for folder in sorted(tmp_path.glob("at *"))]
    assert len(seen) > 8 and seen == sorted(seen) and set(seen) == {1, 2}


def save_and_die(path, victim, changes):
    model, counter = lazyshard.shard(filled_with(2)), itertools.count()
    if dist.get_rank() == victim:
        before_each_change_to_files(
            lambda: next(counter) == changes and os.kill(os.getpid(), signal.SIGKILL)
        )
    with pytest.raises(dist.DistError, match=f"rank {victim} exited or was killed"):
        lazyshard.save(path, model)


@pytest.mark.parametrize(("victim", "changes"), [(1, 2), (0, 8)])
def test_a_killed_rank_leaves_the_previous_checkpoint(tmp_path, victim, changes):
    lazyshard.save(tmp_path, filled_with(1))
    with Ranks(2) as ranks:
        ranks.run(save_and_die, tmp_path, victim, changes, survivors=[1 - victim])
    assert value_in(tmp_path) == 1
    lazyshard.save(tmp_path, filled_with(3))
    assert value_in(tmp_path) == 3 and len(list(tmp_path.iterdir())) == 4


@contextlib.contextmanager
def with_a_full_disk(_folder):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def read_only(folder):
    """Permissions do not bind root, so that becomes another user meanwhile."""
    user = os.geteuid()
    folder.chmod(0o555)
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)
        folder.chmod(0o700)


def save_and_wait(folder, model, background):
    future = lazyshard.save(folder, model, background=background)
    if background:
        future.result()


def check_failure(fault, rank, cause, background):
    model = lazyshard.shard(filled_with(1))
    with shared_folder() as folder:
        lazyshard.save(folder, model, background=True).result()
        files = sorted(folder.iterdir())
        with torch.no_grad():
            model.weight.add_(1), model.bias.add_(1)
        dist.barrier()
        message = f"on rank {rank}: cannot write to .*{cause}.*as it was"
        with (
            fault(folder) if dist.get_rank() == rank else contextlib.nullcontext(),
            pytest.raises(OSError, match=message),
        ):
            save_and_wait(folder, model, background)
        dist.barrier()
        assert value_in(folder) == 1 and sorted(folder.iterdir()) == files
        lazyshard.save(folder, model)
        assert value_in(folder) == 2


@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize(
    ("fault", "rank", "cause"),
    [(with_a_full_disk, 1, "File too large"), (read_only, 0, "Permission denied")],
)
def test_a_bad_disk_is_an_error_on_every_rank_and_loses_nothing(
    world, fault, rank, cause, background
):
    world(2).run(check_failure, fault, rank, cause, background)


@on_ranks(3, ["c10d"])
def test_ranks_that_share_no_file_system_are_told_so():
    model = lazyshard.shard(filled_with(1))
    with shared_folder() as root:
        folder = root / f"host {dist.get_rank() // 2}"
        for background in False, True:
            with pytest.raises(FileNotFoundError, match="on rank 2: .*do not share a file system"):
                save_and_wait(folder, model, background)
        lazyshard.save(root / "host 0" / "saved", model)
        with pytest.raises(FileNotFoundError, match="on rank 2: .*do not share a file system"):
            lazyshard.load(folder / "saved", model)
