"""Finds the native library for the installed torch, and compiles it if there is none yet.

Importing this needs neither torch nor the library, so the tools can report that one is missing.
"""

import importlib.metadata
import sys
from pathlib import Path

from lazyshard._library import cache, cmake
from lazyshard._library.target import PACKAGE, BuildError, Target

__all__ = [
    "LIBRARY",
    "BuildError",
    "Target",
    "describe_cuda",
    "find_prefix",
    "is_tool_starting",
    "load",
]

LIBRARY = Path("lib", "liblazyshard.so")


def is_tool_starting() -> bool:
    """Whether Python is importing the package on its way to `-m lazyshard.build` or `.check`."""
    if sys.argv[:1] != ["-m"] or len(sys.argv) > len(sys.orig_argv):
        return False
    # The module comes just before its own arguments, perhaps joined to the flag.
    return sys.orig_argv[-len(sys.argv)].endswith(("lazyshard.build", "lazyshard.check"))


def _compiled_at_install(target: Target) -> Path | None:
    """What `pip install --no-build-isolation` left, unless torch has changed since."""
    installed = (
        Path(str(distribution.locate_file("lazyshard")))
        for distribution in importlib.metadata.distributions(name="lazyshard")
    )
    # An editable install keeps the library in a folder of its own, with no Python in it.
    editable = (prefix for prefix in installed if not (prefix / "__init__.py").exists())
    for prefix in (PACKAGE, *editable):
        record = prefix / "lib" / "built_against.txt"
        if record.exists() and record.read_bytes() == target.torch_build:
            return prefix
    return None


def _build(target: Target, work: Path, prefix: Path, log: Path) -> None:
    cmake.build(target, work, prefix, log)
    sys.stderr.write(f"lazyshard: compiled. CUDA is {describe_cuda(prefix)}.\n")


def find_prefix(again: bool = False) -> Path:
    """The folder with lib/ and include/. With `again`, it is compiled even if it is there."""
    target = Target()
    installed = _compiled_at_install(target)
    fix = "install lazyshard again" if installed else "run `python -m lazyshard.build --force`"
    if installed and again:
        raise BuildError(f"pip compiled the library in {installed}. To replace it, {fix}.")
    prefix = installed or cache.find_or_build(target, _build, again)
    if target.cuda == "ON" and (status := describe_cuda(prefix)).startswith("off"):
        raise BuildError(
            f"LAZYSHARD_CUDA is ON, but in {prefix} CUDA is {status}. Mend that, and {fix}."
        )
    return prefix


def load(prefix: Path) -> None:
    import torch

    try:
        torch.ops.load_library(str(prefix / LIBRARY))
    except OSError as error:
        cause = str(error.__cause__ or error)
        fix = f"Delete {prefix / 'lib' if prefix == PACKAGE else prefix} to have it compiled again."
        if "GLIBCXX" in cause or "CXXABI" in cause:
            fix = (
                "This Python has an older libstdc++ than the compiler. Update it (under conda: "
                f"`conda update libstdcxx-ng`), or set CXX to an older compiler. {fix}"
            )
        raise BuildError(f"its library does not load ({cause}). {fix}") from None


def describe_cuda(prefix: Path) -> str:
    """Starts with "on" or "off". With "off", it says why."""
    return (prefix / "lib" / "cuda.txt").read_text("utf-8").strip()
