"""tools/simulate, on scripts that know nothing of the simulator."""

import re
import subprocess
import sys

import pytest
import torch
from launch import ROOT

pytestmark = pytest.mark.simulated

PROLOGUE = """
import os, sys, time, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
torch.accelerator.set_device_index(int(os.environ["LOCAL_RANK"]))
device = torch.accelerator.current_accelerator()
"""


def simulate(folder, source, options=(), arguments=()):
    script = folder / "my script.py"
    script.write_text(PROLOGUE + source)
    command = [sys.executable, ROOT / "tools/simulate.py", *options, script, *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_a_script_trains_and_gets_its_arguments(tmp_path):
    (tmp_path / "beside.py").write_text("WIDTH = 2")
    source = """
import beside, lazyshard
model = lazyshard.shard(torch.nn.Linear(beside.WIDTH, 1).to(device))
model(torch.full((2,), 2.0 * rank, device=device)).backward()
pair = dist.new_group([0, 1])
if rank == 0:
    print(model.weight.grad.tolist(), dist.group.WORLD.bound_device_id, sys.argv[1:])
dist.destroy_process_group()
"""
    done = simulate(tmp_path, source, ["--ranks", "3"], ["--ranks", "a b", "--r"])
    assert done.returncode == 0, done.stderr
    bound = "sim:0" if torch.__version__ >= "2.15" else None
    assert done.stdout == f"[[2.0, 2.0]] {bound} ['--ranks', 'a b', '--r']\n"
    assert sorted(re.findall(r"^rank (\d): [\d,]+ launches", done.stderr, re.M)) == list("012")


def test_a_hang_fails_the_run_even_if_the_script_swallows_it(tmp_path):
    source = """
dist.init_process_group()
x = torch.ones(1, device=device)
if rank == 1:
    time.sleep(100)
dist.all_reduce(x)
try:
    x.item()
except RuntimeError:
    sys.exit(0)
"""
    done = simulate(tmp_path, source, ["--patience", "0.5"])
    assert done.returncode == 1 and re.search("sim: hang: for 0.5 s .* all_reduce", done.stderr)
