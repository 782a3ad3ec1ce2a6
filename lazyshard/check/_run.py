"""Describes the machine, runs the checks, and races."""

import argparse
import dataclasses
import math

import torch

from lazyshard.check import _devices, _job, _machine
from lazyshard.check._checks import CHECKS, Checker
from lazyshard.check._race import Race, as_table
from lazyshard.check._report import Report
from lazyshard.check._systems import SYSTEMS
from lazyshard.check._workload import small_gpt

_MOST_DEFAULT_RANKS = 8
# Layers, width, vocabulary, batch and context.
_ON_THE_CPU, _ON_A_DEVICE = (6, 384, 2048, 1, 64), (8, 768, 8192, 4, 256)


def settle_arguments(args: argparse.Namespace) -> None:
    """Fills in the defaults. Raises ValueError for what this machine does not have."""
    args.device = _devices.best() if args.device is None else _devices.parse(args.device)
    args.ranks = args.ranks or min(max(_devices.count(args.device), 2), _MOST_DEFAULT_RANKS)
    names = [*CHECKS, "race"]
    if unknown := [name for name in args.only or () if name not in names]:
        raise ValueError(f"there is no check {unknown[0]!r}. Choose from {', '.join(names)}.")
    args.only = args.only or names


def describe_machine(args: argparse.Namespace, report: Report) -> None:
    versions, devices, settings = _machine.versions(), _machine.devices(), _machine.settings()
    report.add_fact("versions", versions, ", ".join(map(" ".join, versions.items())))
    report.add_fact("devices", devices, ", ".join(devices))
    report.add_fact("settings", settings, " ".join(map("=".join, settings.items())) or "none")
    shared = args.device.type != "cpu" and args.ranks > _devices.count(args.device)
    ranks = {"count": args.ranks, "device": str(args.device), "share_devices": shared}
    sharing = ", sharing devices" if shared else ""
    report.add_fact("ranks", ranks, f"{args.ranks} on {args.device}{sharing}")


def run_checks(args: argparse.Namespace, report: Report) -> None:
    _job.preload()
    checker = Checker(args.ranks, args.device, args.timeout)
    report.say("")
    for name in CHECKS:
        if name in args.only:
            report.add_check(**dataclasses.asdict(checker.run(name)))
    report.keep("transport", checker.transport)
    if "race" in args.only:
        _race(args.ranks, args.device, args.timeout, report)


def _race(world: int, device: torch.device, timeout: float, report: Report) -> None:
    layers, width, vocab, batch, context = _ON_THE_CPU if device.type == "cpu" else _ON_A_DEVICE
    workload = small_gpt(layers, width, vocab, batch, context, warmup=2, rounds=4, steps=2)
    report.say(
        f"\nrace      a GPT of {layers} layers, {width} wide; {batch * context} tokens a rank"
    )
    if device.type != "cpu" and world > _devices.count(device):
        report.say("          The ranks take turns on a device, so the times say little.")
    race = Race(SYSTEMS, workload, world, device, timeout)
    race.measure_time()
    race.measure_memory()
    report.say(as_table(race.results))
    report.keep(
        "race",
        {
            name: {key: x if math.isfinite(x) else None for key, x in result.figures().items()}
            | {"error": result.error or None}
            for name, result in race.results.items()
        },
    )
    # Slow is no failure. Wrong is, and so is a crash where DDP has none.
    ours, theirs = race.results["lazyshard"], race.results["ddp"]
    finished = len(ours.seconds) == len(theirs.seconds) > 0
    if ours.crash is not None and not theirs.error:
        report.add_check("race", "failed", ours.error, outputs=ours.crash)
    elif finished and not abs(ours.loss / theirs.loss - 1) < 1e-2:
        report.add_check("race", "failed", f"the loss is {ours.loss}, and DDP's {theirs.loss}")
