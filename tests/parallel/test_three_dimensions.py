"""The example on a 2 x 2 x 2 mesh has the losses of its model on one rank."""

import runpy

import pytest
import torch
from integrations.common import as_under_torchrun
from launch import ROOT, run_example
from ranks import Ranks

STEPS = 4


def run_on_a_rank():
    with as_under_torchrun():
        return run_example("llama_3d", "--steps", STEPS)


def test_a_small_llama():
    example = runpy.run_path(str(ROOT / "examples" / "llama_3d.py"))
    model, expected = example["llama"](), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=example["LEARNING_RATE"])
    for step in range(1, STEPS + 1):
        inputs, targets = example["batch"](step)
        (loss := example["loss_of"](model(inputs), targets)).backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    with Ranks(8) as ranks:
        output = "".join(ranks.run(run_on_a_rank, transport="auto", seconds=180))
    losses = [float(line.split()[-1]) for line in output.splitlines()]
    assert losses == pytest.approx(expected, abs=1e-4) and losses[-1] < losses[0]
