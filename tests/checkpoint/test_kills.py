"""A rank is killed at a random point of a save, and the last good checkpoint loads."""

import itertools
import os
import random
import signal
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from launch import ROOT, torchrun
from ranks import Ranks
from torch import nn

import lazyshard
from checkpoint.test_atomicity import before_each_change_to_files

SAVES = 40  # More than any rank survives.


def layers():
    return nn.Sequential(*(nn.Linear(40, 40) for _ in range(3)))


@torch.no_grad()
def save_until_killed(folder, seed, victim):
    """Returns the last save that is known to be whole, and the error."""
    chance, background = random.Random(seed), seed % 2 == 1
    model, last = lazyshard.shard(layers()), -1
    try:
        for number in range(SAVES):
            for p in model.parameters():
                p.fill_(number)
            if number == 1 and dist.get_rank() == victim:
                if seed % 4 < 2:  # Anywhere, inside lazyshard's native code too.
                    signal.signal(signal.SIGALRM, signal.SIG_DFL)
                    signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.001, 0.1))
                else:
                    counter, point = itertools.count(), chance.randrange(12 if victim else 60)
                    kill = lambda: next(counter) == point and os.kill(os.getpid(), signal.SIGKILL)  # noqa: B023
                    before_each_change_to_files(kill)
            future = lazyshard.save(folder, model, extra={"number": number}, background=background)
            for p in model.parameters():
                p.fill_(-1)
            last = number if future is None or future.result() is None else last
            time.sleep(0.003)
    except dist.DistError as error:
        return last, str(error)
    raise AssertionError("no rank was killed")


SEEDS = [
    pytest.param(
        seed, marks=[] if seed < 4 else pytest.mark.extra if seed < 24 else pytest.mark.exhaustive
    )
    for seed in range(200)
]


@pytest.mark.parametrize("seed", SEEDS)
def test_the_last_good_checkpoint_loads_and_the_error_names_the_rank(tmp_path, seed):
    size, transport = [(2, "shm"), (3, "c10d"), (2, "c10d")][seed % 3]
    victim = random.Random(-seed).randrange(size)
    survivors = [rank for rank in range(size) if rank != victim]
    with Ranks(size) as ranks:
        reports = ranks.run(
            save_until_killed, tmp_path, seed, victim, transport=transport, survivors=survivors
        )
    assert all(f"rank {victim} exited or was killed" in error for _, error in reports)
    with warnings.catch_warnings(), torch.random.fork_rng([]):
        warnings.filterwarnings("ignore", ".*at another world size")
        lazyshard.load(tmp_path, model := layers(), extra=(extra := {"number": None}))
    assert nn.utils.parameters_to_vector(model.parameters()).unique().tolist() == [extra["number"]]
    assert extra["number"] - max(last for last, _ in reports) in (0, 1)
    lazyshard.save(tmp_path, model)
    assert len(list(tmp_path.iterdir())) == 4


@pytest.mark.extra
def test_the_example_comes_back_at_the_same_size_and_at_another(tmp_path):
    def job(size, name, *flags):
        example = ROOT / "examples" / "restarts.py"
        return torchrun(size, "--max-restarts", 1, example, "--output", tmp_path / name, *flags)

    def weights(name):
        model = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, 32))
        lazyshard.load(tmp_path / name, model)
        return model.state_dict()

    assert "resumed" not in job(2, "calm")
    assert "on 2 ranks" in job(2, "killed", "--kill-at", 25)
    torch.testing.assert_close(weights("killed"), weights("calm"), rtol=0, atol=0)
    output = job(3, "killed", "--steps", 50)
    assert output.startswith("resumed after step 40 on 3 ranks") and "step 50" in output
