"""The three ways in, and the installed package, each as a user would meet it."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from launch import ROOT, run, torchrun

import lazyshard


def assert_learns(output):
    first, last = map(float, re.findall(r"step \d+: loss (\S+)", output))
    assert last < first / 10


def test_the_python_example(tmp_path):
    text = tmp_path / "my tëxt.txt"
    text.write_text("The quick brown fox jumps over the lazy dog.\r\n" * 40, encoding="utf-8-sig")
    output = torchrun(
        2, ROOT / "examples/finetune.py", "--text", text, "--steps", 3, "--batch", 1, "--length", 22
    )
    start, end, stored, whole, _ = map(float, re.findall(r"[\d.]+(?= at| MB)", output))
    assert end < start and stored <= 0.51 * whole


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


def test_a_libtorch_program(tmp_path):
    prefix = f"-DCMAKE_PREFIX_PATH={lazyshard.cmake_prefix_path()}"
    run(
        "cmake",
        "-S",
        ROOT / "examples/libtorch",
        "-B",
        tmp_path,
        prefix,
        f"-DPython_EXECUTABLE={sys.executable}",
    )
    run("cmake", "--build", tmp_path)
    assert "python" not in run(
        "readelf", "-d", tmp_path / "train", lazyshard.library_path()
    ).lower().replace("/python", "")
    command = tmp_path / "train", tmp_path / "store"
    with subprocess.Popen([*command, "1", "2"], stdout=subprocess.PIPE, text=True) as other:
        try:
            output = run(*command, 0, 2, seconds=60) + other.communicate(timeout=60)[0]
        finally:
            other.kill()
    assert other.returncode == 0
    assert_learns(output)
    first, second = re.findall(r"stores 32 of 64 weights, whose sum is (\S+)", output)
    assert first == second


@pytest.fixture(scope="module")
def unpacked_wheel(tmp_path_factory):
    """Built in the tools' own build folder if there is one, which saves compiling again."""
    folder = tmp_path_factory.mktemp("wheel")
    reuse = [f"--config-settings=build-dir={ROOT / 'build'}"] if (ROOT / "build").exists() else []
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-build-isolation",
        "--no-deps",
        *reuse,
        "-w",
        folder,
        ROOT,
        seconds=900,
    )
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def python_with(site, script):
    """Runs with -S, so that an editable install cannot stand in for `site`."""
    paths = [site, *(path for path in sys.path if "-packages" in path)]
    environment = {k: v for k, v in os.environ.items() if k != "RANK"} | {
        "PYTHONPATH": os.pathsep.join(map(str, paths))
    }
    return subprocess.run(
        [sys.executable, "-S", "-c", script],
        capture_output=True,
        text=True,
        env=environment,
        cwd=site.parent,
    )


def test_the_wheel_works_outside_the_checkout_and_without_a_launcher(unpacked_wheel):
    done = python_with(
        unpacked_wheel,
        """
import torch, lazyshard
model = lazyshard.shard(torch.nn.Linear(2, 1))
model(torch.ones(2)).backward()
print(lazyshard.library_path(), lazyshard.is_sharded(model.bias.grad), model.bias.grad.item())
""",
    )
    assert done.stdout == f"{unpacked_wheel}/lazyshard/lib/liblazyshard.so True 1.0\n", done.stderr


def test_another_torch_is_refused_with_the_rebuild_command(unpacked_wheel, tmp_path):
    site = shutil.copytree(unpacked_wheel, tmp_path / "site")
    record = site / "lazyshard/lib/built_against.txt"
    record.write_text(record.read_text().replace("__version__ = '2", "__version__ = '1"))
    error = python_with(site, "import lazyshard").stderr
    assert re.search(
        r"ImportError: lazyshard was built against torch 1\..* but this is torch 2\.", error
    )
    assert "pip install --no-build-isolation --no-cache-dir" in error
