"""Installing, and compiling on first use.

Most of these compile a project of one line in the real sources' place, with the real CMake.
"""

import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import zipfile
from pathlib import Path

import pytest
import torch
from launch import ROOT, run

import lazyshard
from lazyshard import _library

# Each build adds a line to $BUILDS, and waits for as long as $HOLD exists.
PROJECT = """
cmake_minimum_required(VERSION 3.22)
project(lazyshard LANGUAGES CXX)
file(APPEND "$ENV{BUILDS}" "build\\n")
add_library(lazyshard SHARED ops/one.cpp)
add_custom_command(TARGET lazyshard POST_BUILD VERBATIM
                   COMMAND sh -c "while [ -e \\"$HOLD\\" ]; do sleep 0.1; done")
install(TARGETS lazyshard LIBRARY DESTINATION lib)
file(WRITE "${PROJECT_BINARY_DIR}/cuda.txt" "off")
install(FILES "${PROJECT_BINARY_DIR}/cuda.txt" DESTINATION lib)
"""

# Enough of torch to choose a library and load it. The real one takes seconds to import.
TORCH = """
import ctypes, types
from torch import version
__version__ = version.__version__
distributed = types.SimpleNamespace(is_available=lambda: True)
ops = types.SimpleNamespace(load_library=ctypes.CDLL)
"""


class Machine:
    """A user's: an installed wheel, a torch and a home."""

    def __init__(self, folder):
        self.site, self.home, self.hold = folder / "site", folder / "my hömé", folder / "hold"
        self.builds, self.sources = folder / "builds", self.site / "lazyshard/src"
        self.cache = self.home / ".cache/lazyshard"
        shutil.copytree(ROOT / "lazyshard", self.site / "lazyshard")
        for path in self.sources / "ops", self.site / "torch", self.home:
            path.mkdir(parents=True)
        (self.sources / "CMakeLists.txt").write_text(PROJECT)
        (self.sources / "ops/one.cpp").write_text("int one() { return 1; }\n")
        (self.site / "torch/__init__.py").write_text(TORCH)
        self.install_torch("2.11.0")
        self.builds.touch()

    def install_torch(self, version, cuda=None):
        (self.site / "torch/version.py").write_text(f"__version__, cuda = {version!r}, {cuda!r}\n")

    def start(self, *arguments, **variables):
        environment = {
            "PATH": os.environ["PATH"],
            "HOME": self.home,
            "BUILDS": self.builds,
            "HOLD": self.hold,
            "PYTHONPATH": self.site,
            "PYTHONDONTWRITEBYTECODE": 1,
            **variables,
        }
        return subprocess.Popen(
            [sys.executable, "-S", *(arguments or ("-m", "lazyshard.build"))],
            env={name: str(value) for name, value in environment.items()},
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def build(self, **variables):
        """The library's path."""
        return library_of(self.start(**variables))

    def refusal(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        output, errors = process.communicate(timeout=120)
        assert process.returncode == 1 and (arguments or "Traceback" not in errors), errors
        return output + errors

    def count_builds(self):
        return len(self.builds.read_text().splitlines())

    def entries(self):
        return [path for path in self.cache.iterdir() if path.is_dir()]


def library_of(process):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == 0, errors
    return Path(output.splitlines()[0].removeprefix("library: "))


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


def test_the_first_use_compiles_with_a_bar_and_the_second_needs_no_compiler(machine):
    output, errors = machine.start().communicate(timeout=120)
    assert "compiling for torch 2.11.0" in errors and f"[{'#' * 30}] 100%" in errors
    assert errors.endswith("lazyshard: compiled. CUDA is off.\n")
    (entry,) = machine.entries()
    assert output == f"library: {entry}/lib/liblazyshard.so\nCUDA:    off\n"
    assert machine.start(PATH="/nowhere").communicate(timeout=120) == (output, "")


def test_eight_ranks_compile_once(machine):
    machine.hold.touch()
    ranks = [machine.start() for _ in range(8)]
    first_lines = sorted(rank.stderr.readline().split()[1] for rank in ranks)
    machine.hold.unlink()
    assert first_lines == ["compiling"] + ["waiting"] * 7
    assert len(set(map(library_of, ranks))) == machine.count_builds() == 1


@pytest.mark.parametrize(
    ("kill", "number"),
    [(os.killpg, signal.SIGKILL), (os.kill, signal.SIGKILL), (os.killpg, signal.SIGTERM)],
)
def test_a_killed_build_leaves_nothing_that_loads_and_a_waiting_rank_takes_over(
    machine, kill, number
):
    machine.hold.touch()
    victim = machine.start()
    wait_until(lambda: any(machine.cache.glob("*/build/liblazyshard.so")))
    heir = machine.start(HOLD="")
    assert "waiting" in heir.stderr.readline()
    kill(victim.pid, number)
    try:
        library = library_of(heir)  # With the victim's own tools still running, if it died alone.
    finally:
        machine.hold.unlink()
    victim.communicate()
    assert machine.entries() == [library.parents[1]] and machine.count_builds() == 2


def test_another_torch_or_other_sources_get_a_library_of_their_own(machine):
    first = machine.build()
    machine.install_torch("2.11.0+cpu")
    second = machine.build()
    (machine.sources / "ops/one.cpp").write_text("int one() { return 2; }\n")
    assert len({first, second, machine.build()}) == machine.count_builds() == 3


def test_a_library_from_install_time_serves_its_own_torch_alone(machine):
    own = machine.site / "lazyshard/lib"
    shutil.move(machine.build().parent, own)
    shutil.rmtree(machine.cache)
    shutil.copy(machine.site / "torch/version.py", own / "built_against.txt")
    assert machine.build() == own / "liblazyshard.so" and not machine.cache.exists()
    machine.install_torch("2.12.0")
    assert machine.build().is_relative_to(machine.cache)


def test_a_new_toolkit_compiles_again_and_a_node_without_one_does_not(machine, tmp_path):
    def with_toolkit(version):
        nvcc = tmp_path / "nvcc"
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, V{version}'\n")
        nvcc.chmod(0o755)
        return machine.build(CUDACXX=nvcc)

    machine.install_torch("2.11.0", cuda="13.0")
    older, newer = with_toolkit("13.0.88"), with_toolkit("13.1.80")
    assert older != newer == machine.build(CUDACXX="none") and machine.count_builds() == 2


def test_asking_for_cuda_shares_the_library_and_refuses_one_without(machine):
    library = machine.build()
    assert "CUDA is off. Mend that, and run" in machine.refusal(LAZYSHARD_CUDA="on")
    library.with_name("cuda.txt").write_text("on")
    assert machine.build(LAZYSHARD_CUDA="ON", CUDAARCHS="90") == library
    assert machine.count_builds() == 1


def test_force_replaces_a_library_once_the_new_one_is_built(machine):
    library, force = machine.build(), ("-m", "lazyshard.build", "--force")
    assert "set CXX" in machine.refusal(*force, CXX="false") and library.exists()
    library.write_bytes(b"")
    assert library_of(machine.start(*force)) == library and len(machine.entries()) == 1


def test_a_home_that_cannot_be_written_names_the_variable(machine, tmp_path):
    (machine.home / ".cache").touch()  # Permissions would not stop root.
    assert "Set LAZYSHARD_CACHE to a folder" in machine.refusal()
    assert machine.build(LAZYSHARD_CACHE=tmp_path / "a b").is_relative_to(tmp_path / "a b")


def test_a_cache_that_is_filled_is_only_read(machine):
    library = machine.build()
    for path in machine.cache.iterdir():
        if path.is_file():
            path.unlink()
    assert machine.build() == library and [*machine.cache.iterdir()] == machine.entries()


@pytest.mark.parametrize(
    ("variables", "fix"),
    [
        ({"PATH": "/nowhere"}, "none was found. Install g++"),
        ({"CXX": "g++-99 -m64"}, "CXX names 'g++-99', which was not found"),
        ({"CXX": "false"}, "set CXX to g++"),
        ({"LAZYSHARD_CUDA": "maybe"}, "must be AUTO, ON or OFF"),
    ],
)
def test_what_is_missing_is_named(machine, variables, fix):
    assert fix in machine.refusal(**variables)
    assert not any(machine.cache.glob("*/lib"))


def test_a_compiler_error_is_quoted_and_a_newer_torch_blamed(machine):
    (machine.sources / "ops/one.cpp").write_text("int one() { return renamed; }\n")
    machine.install_torch("2.40.0")
    message = machine.refusal()
    assert "renamed" in message and "made for torch 2.11 to 2.16" in message
    assert "renamed" in next(machine.cache.glob("*.log")).read_text() and not machine.entries()


def test_a_damaged_library_says_what_to_delete(machine):
    library = machine.build()
    library.write_bytes(b"")
    assert f"Delete {library.parents[1]} to have it compiled again" in machine.refusal()


def test_an_old_torch_or_none_is_refused_by_the_import_and_by_the_tools(machine):
    ways = ("-c", "import lazyshard"), (), ("-mlazyshard.check", "--json")
    machine.install_torch("2.9.1")
    for way in ways:
        assert "this is torch 2.9.1. Install torch 2.11 to 2.16." in machine.refusal(*way)
    shutil.rmtree(machine.site / "torch")
    for way in ways:
        assert "install torch 2.11 to 2.16 first" in machine.refusal(*way)


def sources_in(folder):
    return {
        str(path.relative_to(folder)): path.read_bytes()
        for name in ("CMakeLists.txt", "cmake", "csrc", "dispatch", "ops")
        for path in [folder / name, *(folder / name).rglob("*")]
        if path.is_file() and "__pycache__" not in path.parts
    }


def call_backend(source, hook, output, prologue=""):
    script = f"import sys; sys.path[:0] = ['cmake']\n{prologue}\nimport build_backend\n"
    run(sys.executable, "-c", f"{script}build_backend.{hook}", output, cwd=source, seconds=900)


def test_without_torch_an_sdist_becomes_a_wheel_of_sources_that_asks_for_no_torch(tmp_path):
    call_backend(ROOT, "build_sdist(sys.argv[1])", tmp_path)
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as sdist:
        sdist.extractall(tmp_path, filter="data")
    source = tmp_path / f"lazyshard-{lazyshard.__version__}"
    call_backend(source, "build_wheel(sys.argv[1])", tmp_path, "sys.modules['torch'] = None")
    with zipfile.ZipFile(next(tmp_path.glob("*-py3-none-any.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    assert sources_in(site / "lazyshard/src") == sources_in(ROOT)
    metadata = next(site.glob("*.dist-info/METADATA")).read_text()
    assert "Requires-Dist: ninja" in metadata and "Requires-Dist: torch" not in metadata


def test_with_torch_the_wheel_is_compiled_and_works_outside_the_checkout(tmp_path):
    """It is built in the tools' own build folder if there is one, which saves compiling again."""
    settings = {"build-dir": str(ROOT / "build")} if (ROOT / "build").exists() else {}
    call_backend(ROOT, f"build_wheel(sys.argv[1], {settings!r})", tmp_path)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site := tmp_path / "site")
    script = """
import torch, lazyshard
model = lazyshard.shard(torch.nn.Linear(2, 1))
model(torch.ones(2)).backward()
print(lazyshard.library_path(), lazyshard.is_sharded(model.bias.grad), model.bias.grad.item())
"""
    paths = [site, *(path for path in sys.path if "-packages" in path)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    # With -S, so that an editable install cannot stand in for `site`.
    output = run(sys.executable, "-S", "-c", script, env=environment, cwd=tmp_path)
    assert output == f"{site}/lazyshard/lib/liblazyshard.so True 1.0\n"


def test_the_library_says_whether_it_has_cuda():
    status = _library.describe_cuda(Path(lazyshard.cmake_prefix_path()))
    has_kernel = ".nv_fatbin" in run("readelf", "-S", lazyshard.library_path())
    assert status.startswith("on, with nvcc" if has_kernel else "off, since")
    assert torch.version.cuda is not None or not has_kernel
