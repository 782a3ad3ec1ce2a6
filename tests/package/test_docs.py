"""The code in the docs runs, and so do the examples that need no trainer."""

import re

import pytest
from checkpoint.common import shared_folder
from launch import ROOT, run_example

import lazyshard

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# What the pages take for granted.
PREAMBLE = """
import torch, torch.distributed as dist, lazyshard
from torch import nn
rank = dist.get_rank()
make_model = lambda: nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 2))
model, batches = make_model(), [torch.ones(4, 8)] * 2
"""


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def run_page(page):
    names = {}
    with shared_folder() as folder, pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for block in PREAMBLE, *blocks_of(page):
            exec(compile(block, str(page), "exec"), names)
    return any(lazyshard.is_sharded(p) for p in names["model"].parameters())


@pytest.mark.parametrize("page", [*filter(blocks_of, PAGES)], ids=lambda page: page.name)
def test_the_python_in_a_page_runs(world, page):
    assert all(world(2).run(run_page, page))


def test_the_api_page_has_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in lazyshard.__all__ if f"`{name}" not in text] == []


def test_the_tracing_example(world):
    output, silent = world(2).run(run_example, "trace")
    assert output.count("aten.addmm.default") == 4 and output.count("aten.linear.default") == 2
    assert f"FLOPs: {2 * 4 * (8 * 32 + 32 * 2)}" in output and not silent


def test_the_memory_estimate(world):
    (output,) = world(1).run(run_example, "estimate_memory", "--ranks", "8", "--layers", "2")
    ranks, shards, _, activations, _ = map(float, output.splitlines()[-1].split())
    assert output.startswith("0.7B") and (ranks, shards) == (8, 1.2) and 0.5 < activations < 2
