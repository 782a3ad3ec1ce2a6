"""Compiles the native library with CMake, and explains a failure."""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from lazyshard._library.progress import Progress
from lazyshard._library.target import NEWEST_TORCH, TESTED_TORCH, BuildError, Target

_STEP = re.compile(r"\[(\d+)/(\d+)\]|\[ *(\d+)%\]")  # As Ninja and Make print it.
_ERROR = re.compile(r"error:|CMake Error|fatal|undefined reference|Killed|No space")


def _find_tool(name: str) -> str | None:
    """pip's first. Its folder is not on the path unless the environment is activated."""
    package = importlib.util.find_spec(name)
    roots = package and package.submodule_search_locations or []
    folders = [*(f"{root}/data/bin" for root in roots), sysconfig.get_path("scripts")]
    folders.append(sysconfig.get_path("scripts", "posix_user"))
    return shutil.which(name, path=os.pathsep.join(folders)) or shutil.which(name)


def _check_compiler() -> None:
    named = shlex.split(os.environ.get("CXX", ""))[:1]
    if not any(map(shutil.which, named or ["c++", "g++", "clang++"])):
        lack = f"CXX names {named[0]!r}, which was not found" if named else "none was found"
        raise BuildError(
            f"it needs a C++20 compiler once for each torch, and {lack}. Install g++ 11 or later "
            "(`apt install g++`, `dnf install gcc-c++`), or set CXX to one."
        )


def _advice(target: Target, output: str) -> str:
    if "No space left" in output or "quota exceeded" in output:
        return "Make room, or set LAZYSHARD_CACHE to a folder on another disk."
    if "Killed" in output:
        return "The compiler may have run out of memory. Set MAX_JOBS=1."
    if target.torch_release > NEWEST_TORCH:
        return f"This release is made for {TESTED_TORCH}. Upgrade lazyshard, or use one of those."
    advice = "If the compiler is at fault, set CXX to g++ 11 or later."
    if target.toolkit:
        advice += f" If {target.nvcc} is, set CUDACXX to another, or to none to go without."
    return advice


def _failure(target: Target, log: Path) -> BuildError:
    output = log.read_text("utf-8", "replace")
    lines = [line[:300] for line in output.splitlines() if line.strip()]
    last_few = max(len(lines) - 8, 0)
    causes = (i for i, line in enumerate(lines) if _ERROR.search(line) and " -o " not in line)
    excerpt = "\n".join(f"  {line}" for line in lines[next(causes, last_few) :][:8])
    return BuildError(
        f"compiling for torch {target.torch_version} failed:\n{excerpt}\n"
        f"{_advice(target, output)} The whole output is in {log}."
    )


def _count_jobs() -> int:
    wish = os.environ.get("MAX_JOBS", "").strip()  # As torch's own extensions read it.
    return max(1, int(wish) if wish.isdecimal() else len(os.sched_getaffinity(0)))


def _commands(target: Target, work: Path, prefix: Path) -> list[list[str]]:
    cmake, ninja = _find_tool("cmake"), _find_tool("ninja")
    if cmake is None or (ninja is None and shutil.which("make") is None):
        raise BuildError(
            f"it needs CMake and Ninja. Run `{sys.executable} -m pip install cmake ninja`."
        )
    settings = {
        "TORCH_ROOT": target.torch_root,
        "LAZYSHARD_CUDA": target.cuda,
        "CMAKE_INSTALL_RPATH": target.torch_root / "lib",
        **({"CMAKE_MAKE_PROGRAM": ninja} if ninja else {}),
        **(
            {"CUDAToolkit_NVCC_EXECUTABLE": target.nvcc}
            if target.toolkit
            else {"CMAKE_DISABLE_FIND_PACKAGE_CUDAToolkit": "ON"}
        ),
    }
    generator = "Ninja" if ninja else "Unix Makefiles"
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    return [
        [cmake, "-S", str(target.sources), "-B", str(work), "-G", generator, *definitions],
        [cmake, "--build", str(work), "--parallel", str(_count_jobs())],
        [cmake, "--install", str(work), "--prefix", str(prefix)],
    ]


def build(target: Target, work: Path, prefix: Path, log: Path) -> None:
    """Compiles in `work` and installs into `prefix`, with the tools' output in `log`."""
    _check_compiler()
    commands = _commands(target, work, prefix)
    # DESTDIR would send the files elsewhere. The bar reads Ninja's status.
    environment = os.environ | {"DESTDIR": "", "NINJA_STATUS": "[%f/%t] "}
    title = f"compiling for torch {target.torch_version}. This takes a minute or two, once."
    with open(log, "w", 1, "utf-8") as record, Progress(title) as progress:
        for command in commands:
            print(shlex.join(command), file=record)
            with subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
                encoding="utf-8",
                errors="replace",
            ) as process:
                for line in process.stdout or ():
                    record.write(line)
                    if step := _STEP.match(line):
                        progress.advance(int(step[1] or step[3]) / int(step[2] or 100))
            if process.returncode != 0:
                raise _failure(target, log)
        progress.advance(1)
