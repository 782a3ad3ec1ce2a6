"""The three ways in, each as a user would meet it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from launch import ROOT, run, torchrun

import lazyshard


def assert_learns(output):
    first, last = map(float, re.findall(r"step \d+: loss (\S+)", output))
    assert last < first / 10


@pytest.mark.core
def test_the_python_example_learns_as_ddp_does_in_half_the_memory(tmp_path):
    text, outputs = tmp_path / "my tëxt.txt", []
    lines = (f"The café's clock strikes {hour}, and the fox jumps.\n" for hour in range(40))
    content = "".join(lines)
    for encoding, newline, flags in ("utf-16", "\r\n", []), ("utf-8", "\n", ["--ddp"]):
        text.write_text(content, encoding, newline=newline)
        options = "--text", text, "--steps", 3, "--batch", 1, "--length", 22, *flags
        outputs.append(torchrun(2, ROOT / "examples/finetune.py", *options))
    ours, theirs = (re.findall(r"held-out loss (\S+); sample (.*)", output) for output in outputs)
    losses = [float(loss) for loss, _ in ours]
    assert losses == pytest.approx([float(loss) for loss, _ in theirs], abs=1e-3)
    assert losses[1] < losses[0] and ours[0][1] == theirs[0][1] != ours[1][1]
    ranks = re.findall(r"rank \d: (\d+) MB.*under DDP, (\d+) MB", outputs[0])
    assert len(ranks) == 2 and all(int(stored) <= 0.51 * int(whole) for stored, whole in ranks)
    assert f"rank 1: {ranks[1][1]} MB" in outputs[1]


def test_the_native_library_alone():
    output = torchrun(2, ROOT / "examples/native_ops.py", lazyshard.library_path())
    assert "rank 1 stores [5.0, 6.0, 7.0, 8.0, 9.0] and reads the sum 45.0" in output
    assert_learns(output)


def test_a_backward_that_the_native_library_did_not_see_is_refused():
    script = f"""
import torch
torch.ops.load_library({lazyshard.library_path()!r})
torch.ops.lazyshard.shard(torch.ones(3, requires_grad=True), "").sum().backward()
"""
    error = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert "not averaged" in error and "torch.ops.lazyshard.backward(loss)" in error


@pytest.mark.skipif(os.environ.get("LAZYSHARD_CUDA") != "ON", reason="CUDA was not asked for")
def test_the_cuda_code_is_linked():
    assert "libc10_cuda.so" in run("readelf", "-d", lazyshard.library_path())
    assert re.search(rb"NCCL7?Options", Path(lazyshard.library_path()).read_bytes())
    assert ".nv_fatbin" in run("readelf", "-S", lazyshard.library_path())


def run_ranks(size, *command):
    """Starts `command RANK RANKS` for each rank, and returns all that they print."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    commands = ([*map(str, (*command, rank, size))] for rank in range(size))
    processes = [subprocess.Popen(command, **options) for command in commands]
    try:
        output = "".join(process.communicate(timeout=90)[0] for process in processes)
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0] * size, output
    return output


@pytest.mark.extra
def test_a_libtorch_program_trains_saves_and_resumes(tmp_path):
    source = shutil.copytree(ROOT / "examples/libtorch", tmp_path / "source")
    prefix = f"-DCMAKE_PREFIX_PATH={lazyshard.cmake_prefix_path()}"
    run("cmake", "-S", source, "-B", tmp_path, prefix, f"-DPython_EXECUTABLE={sys.executable}")
    run("cmake", "--build", tmp_path)
    needs = run("readelf", "-d", tmp_path / "train", lazyshard.library_path())
    assert "python" not in needs.lower().replace("/python", "")

    def train(folder, steps, size=2):
        return run_ranks(size, tmp_path / "train", tmp_path / folder, steps)

    straight = train("straight", 100)
    assert_learns(straight)
    ending = r"stores (\d+) of 64 weights, whose sum is (\S+)"
    first, second = re.findall(ending, straight)
    assert first == second and first[0] == "32"

    train("resumed", 50)
    shutil.copytree(tmp_path / "resumed", tmp_path / "resized")
    resumed = train("resumed", 100)
    assert "step 50:" in resumed and re.findall(ending, resumed) == [first, second]
    assert [count for count, _ in re.findall(ending, train("resized", 60, 3))] == ["22", "22", "20"]


@pytest.mark.parametrize("transport", ["c10d", "shm"])
def test_every_option_and_guard_through_the_header(tmp_path, transport):
    program = ROOT / "build/tests/header_program"
    if not program.exists():
        pytest.skip("it is built by tools/test")
    output = run_ranks(4, program, tmp_path / "store", transport)
    assert output.count("passed") == 4
