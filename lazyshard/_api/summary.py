"""`summary`."""

import itertools
import re
import time

from torch import nn

from lazyshard import _native
from lazyshard._api.stats import Stats, stats
from lazyshard._core import wrappers
from lazyshard._module import options, registry
from lazyshard._module.sharding import Sharding

_MOSTLY = 0.3  # The share of the time from which waiting is worth advice.


def format_size(count: float) -> str:
    for unit in "B", "KB", "MB":
        if count < 1024:
            return f"{count:.3g} {unit}" if count < 1000 else f"{count:.0f} {unit}"
        count /= 1024
    return f"{count:.1f} GB"


def _unit_lines(names: list[str], sizes: list[int]) -> list[str]:
    """A run of like blocks takes one line."""
    lines = []
    alike = lambda unit: (re.sub(r"\d+", "", unit[0]), unit[1])
    for (_, size), run in itertools.groupby(zip(names, sizes), alike):
        first, *rest = (name for name, _ in run)
        label = f"{first} ... {rest[-1]} ({len(rest) + 1} units)" if rest else first
        lines.append(f"  {label:<44} {format_size(size):>9}{' each' if rest else ''}")
    return lines


def _advice(figures: Stats, elapsed_ns: float, sharding: Sharding, whole: int) -> list[str]:
    advice = []
    narrow = sharding.options.precision.param_dtype is not None
    if figures.gather_wait_ns > _MOSTLY * elapsed_ns:
        if figures.planned_gathers < figures.gathers / 2:
            advice.append(
                "Most gathers were requests, as when ranks run different layers or only evaluate."
            )
        if figures.window_bytes < whole:
            advice.append(
                f"Raise max_gathered_bytes, up to {whole}, or use strategy='shard_grad_op': what "
                "stays in the window is not gathered again."
            )
    if figures.reduction_wait_ns > _MOSTLY * elapsed_ns:
        advice.append("Accumulate gradients under lazyshard.no_sync, and look for a slow rank.")
    if advice or figures.gather_wait_ns + figures.reduction_wait_ns > _MOSTLY * elapsed_ns:
        advice.append("Use a larger batch, which computes more for the same traffic.")
        if not narrow:
            advice.append("Halve the traffic with mixed_precision=MixedPrecision(torch.bfloat16).")
        if len(sharding.rows) == 1 and len(sharding.rows[0]) > 8:
            advice.append("Shard within each host only, with a 2-D DeviceMesh as group.")
    return advice


def summary(module: nn.Module) -> str:
    """How the model is sharded and what that has cost this rank, with advice if it mostly waits."""
    options.check_module("summary", module)
    sharding = registry.sharding_of(module)
    parameters = wrappers.inner(module.parameters())
    names, transports, sizes = _native.units_of(parameters)
    if sharding is None or not names:
        return f"This {type(module).__name__} is not sharded."
    figures, rows = stats(module), sharding.rows
    elapsed_ns = max(1, time.monotonic_ns() - sharding.started_ns)
    ranks = (
        f"{len(rows[0])} ranks" if len(rows) == 1 else f"{len(rows)} copies of {len(rows[0])} ranks"
    )
    whole = sum(p.nbytes for p in parameters)
    waits = figures.gather_wait_ns, figures.reduction_wait_ns
    hits = (
        "nothing to prefetch"
        if transports[0] == "shm"
        else f"{figures.prefetched_gathers} prefetch hits"
    )
    lines = [
        f"{type(module).__name__}: {sharding.options.native['strategy']} over {ranks}, "
        f"transport {', '.join(sorted(set(transports)))}",
        f"Parameters: {format_size(figures.shard_bytes)} on this rank, of {format_size(whole)}",
        *(
            [f"Held whole, since the ranks differ: {format_size(figures.private_bytes)}"]
            if figures.private_bytes
            else []
        ),
        f"Window: {format_size(figures.window_bytes)}; "
        f"peak {format_size(figures.peak_gathered_bytes)}",
        f"Gathers: {figures.gathers}, of which {figures.planned_gathers} planned; {hits}",
        f"Waiting: {waits[0] / 1e9:.2f} s for gathers and {waits[1] / 1e9:.2f} s for gradients, "
        f"{sum(waits) / elapsed_ns:.0%} of the {elapsed_ns / 1e9:.1f} s since shard",
        f"Units: {len(names)}",
        *_unit_lines(names, sizes),
    ]
    if advice := _advice(figures, elapsed_ns, sharding, sum(sizes)):
        lines += ["Waiting dominates. To wait less:", *(f"  - {line}" for line in advice)]
    return "\n".join(lines)
