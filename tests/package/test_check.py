"""`python -m lazyshard.check`. That it passes says little unless each kind of fault fails it."""

import atexit
import json
import os
import sys
import threading
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from launch import ROOT, run
from ranks import accelerator

import lazyshard
from lazyshard.check import _checks, _devices, _job, _run
from lazyshard.check.__main__ import main
from lazyshard.check._systems import SYSTEMS, System


@pytest.fixture(autouse=True)
def with_the_tests_own_forkserver(monkeypatch):
    monkeypatch.setattr(_job, "preload", lambda: None)


def check_as_json(*arguments, **variables):
    command = sys.executable, "-m", "lazyshard.check", "--json", *arguments
    return json.loads(run(*command, env=os.environ | variables, seconds=600))


def statuses(report):
    return {check["name"]: check["status"] for check in report["checks"]}


@pytest.mark.extra
def test_everything_passes_on_the_cpu_and_the_race_has_figures():
    report = check_as_json("--device", "cpu")
    assert report["ok"] and statuses(report) == dict.fromkeys(_checks.CHECKS, "ok")
    assert report["versions"]["torch"] == torch.__version__ and report["ranks"]["count"] == 2
    assert report["transport"]["name"] == "shm" and "one host" in report["transport"]["reason"]
    assert report["build"]["library"] == lazyshard.library_path()
    assert list(report["race"]) == ["ddp", "fsdp2", "lazyshard"]
    assert all(row["best_ms"] and row["peak_mb"] for row in report["race"].values())


@pytest.mark.extra
def test_three_ranks_share_the_best_device(tmp_path):
    """torch loads the simulator as it would any vendor's device, through an entry point."""
    if accelerator() == "sim":
        (plugin := tmp_path / "sim-0.dist-info").mkdir()
        (plugin / "METADATA").write_text("Name: sim\nVersion: 0\n")
        (plugin / "entry_points.txt").write_text("[torch.backends]\nsim = sim:install\n")
    paths = os.pathsep.join(map(str, [tmp_path, ROOT / "tests", os.environ.get("PYTHONPATH", "")]))
    report = check_as_json("--ranks", "3", "--only", *_checks.CHECKS, PYTHONPATH=paths)
    assert statuses(report) == dict.fromkeys(_checks.CHECKS, "ok")
    assert accelerator().startswith(report["ranks"]["device"])
    assert report["ranks"]["share_devices"] or accelerator() != "sim"
    assert report["transport"]["name"] == "peer" or accelerator() != "sim"


def hang_on_rank_1():
    if dist.get_rank() == 1:
        threading.Event().wait()
    yield dist.barrier()


def crash_on_rank_1():
    yield os.abort() if dist.get_rank() == 1 else dist.barrier()


def as_check(work, timeout=60):
    def check(checker):
        with checker.job(work) as job:
            return str(job.advance(timeout))

    return check


def test_a_hang_or_a_crash_is_one_line_with_stacks_and_the_rest_still_run(capsys):
    faults = {"float32": as_check(hang_on_rank_1, 5), "bfloat16": as_check(crash_on_rank_1)}
    with mock.patch.dict(_checks.CHECKS, faults):
        status = main(["--device", "cpu", "--only", *faults, "autocast"])
    _, hang, crash = capsys.readouterr().out.split("FAILED")
    assert "no answer in 5 s from rank 0, 1" in hang and hang.count(" in hang_on_rank_1") == 2
    assert " in barrier" in hang and " in wait" in hang
    assert "Fatal Python error: Aborted" in crash and "ok        autocast" in crash
    assert status == 1 and crash.endswith("Failed: float32, bfloat16.\n")


def with_gradients_too_large(program, *args):
    def shard(model, shard=lazyshard.shard):
        model.norm.weight.register_hook(lambda grad: grad * 1.2)
        return shard(model)

    with mock.patch.object(lazyshard, "shard", shard):
        yield from program(*args)


def without_the_optimizers_state(program, folder):
    with mock.patch.object(lazyshard, "load", lambda *args, load=lazyshard.load: load(*args[:2])):
        yield from program(folder)


def with_a_failing_exit(program):
    atexit.register(os._exit, 3)
    yield from program()


def with_nobody_killed(program):
    with mock.patch("os.kill"):
        yield from program()


@pytest.mark.parametrize(
    ("name", "fault", "complaint"),
    [
        ("float32", with_gradients_too_large, "is off by"),
        ("bfloat16", with_gradients_too_large, "'norm.weight' is off by"),
        ("lone-read", with_gradients_too_large, "is off by"),
        ("checkpoint", without_the_optimizers_state, "is off by"),
        ("killed-rank", with_nobody_killed, "went on without"),
        ("clean-exit", with_a_failing_exit, "exits with status 3"),
    ],
)
def test_a_fault_fails_its_check(name, fault, complaint):
    faulty = lambda world, work, *args, **options: _job.Job(world, fault, work, *args, **options)
    with mock.patch.object(_checks, "Job", faulty):
        outcome = _checks.Checker(2, torch.device("cpu"), 60).run(name)
    assert outcome.status == "failed" and complaint in outcome.detail, outcome


def constant_step(loss, workload):
    return lambda: loss


def stalled_step(workload):
    threading.Event().wait()


def crashing_step(workload):
    os.abort()


@pytest.mark.parametrize(
    ("step", "status", "ends"),
    [(stalled_step, 0, False), (partial(constant_step, 2.0), 1, True), (crashing_step, 1, False)],
)
def test_a_slow_race_is_no_failure_but_a_wrong_loss_or_a_crash_is(capsys, step, status, ends):
    systems = {"ddp": System(partial(constant_step, 1.0)), "lazyshard": System(step)}
    with (
        mock.patch.dict(SYSTEMS, systems, clear=True),
        mock.patch.object(_run.Race, "measure_memory"),
    ):
        assert main(["--device", "cpu", "--only", "race", "--timeout", "5", "--json"]) == status
    race = json.loads(capsys.readouterr().out)["race"]
    assert race["ddp"]["loss"] == 1 and (race["lazyshard"]["error"] is None) == ends


def test_one_rank_skips_what_takes_two(capsys):
    assert (
        main(["--device", "cpu", "--ranks", "1", "--json", "--only", "float32", "late-rank"]) == 0
    )
    assert statuses(json.loads(capsys.readouterr().out)) == {
        "float32": "ok",
        "late-rank": "skipped",
    }


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--ranks 0", "from 1 to 64"),
        ("--ranks 100000", "from 1 to 64"),
        ("--device cuda:99", "Choose from cpu"),
        ("--timeout nan", "positive"),
        ("--only everything", "Choose from transport, float32"),
    ],
)
def test_bad_arguments_are_refused(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("device", "gpus", "world", "indices"),
    [
        ("cuda", 1, 2, [0, 0]),
        ("cuda", 2, 3, [0, 1, 0]),
        ("cuda:1", 4, 2, [1, 1]),
        ("cuda", 4, 2, [0, 1]),
    ],
)
def test_ranks_that_share_a_gpu_seem_to_nccl_to_have_a_host_each(device, gpus, world, indices):
    claims = []
    for rank in range(world):
        with (
            mock.patch.dict(os.environ),
            mock.patch.object(_devices, "_claimed"),
            mock.patch("torch.accelerator.device_count", return_value=gpus),
            mock.patch("torch.accelerator.set_device_index") as set_device,
        ):
            assert _devices.claim(torch.device(device), rank, world) == "cpu:gloo,cuda:nccl"
            claims.append((*set_device.call_args.args, os.environ.get("NCCL_HOSTID")))
    shared = len(set(indices)) < world
    assert claims == [(i, f"rank{rank}" if shared else None) for rank, i in enumerate(indices)]
