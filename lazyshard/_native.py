"""Finds, checks, loads and calls the native library."""

import importlib.metadata
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from lazyshard import _torch_internals

_LIBRARY = Path("lib", "liblazyshard.so")
_REBUILD = (
    f"{sys.executable} -m pip install --no-build-isolation --no-cache-dir --no-deps "
    "--force-reinstall <lazyshard's source folder or git URL>"
)


def _find_prefix() -> Path:
    """The folder with lib/ and include/. An editable install keeps it apart from the sources."""
    here = Path(__file__).resolve().parent
    installed = (
        Path(str(distribution.locate_file("lazyshard")))
        for distribution in importlib.metadata.distributions(name="lazyshard")
    )
    for prefix in (here, *installed):
        if (prefix / _LIBRARY).exists():
            return prefix
    raise ImportError(f"lazyshard's native library has not been built. Run\n  {_REBUILD}")


def _check_torch(record: Path) -> None:
    """One binary serves one build of torch; under another it would fail on a symbol, or worse."""
    built = dict(re.findall(r"^(\w+)[^=\n]*= '(.*)'$", record.read_text(), re.MULTILINE))
    ours = f"{built['__version__']} ({built['git_version'][:9]})"
    running = f"{torch.__version__} ({torch.version.git_version[:9]})"
    if ours != running:
        raise ImportError(
            f"lazyshard was built against torch {ours}, but this is torch {running}. "
            f"Rebuild it:\n  {_REBUILD}"
        )


_prefix = _find_prefix()
_check_torch(_prefix / "lib" / "built_against.txt")
torch.ops.load_library(str(_prefix / _LIBRARY))


def library_path() -> str:
    """The native library, for `torch.ops.load_library`."""
    return str(_prefix / _LIBRARY)


def cmake_prefix_path() -> str:
    """What to put in `CMAKE_PREFIX_PATH` for `find_package(lazyshard)`."""
    return str(_prefix)


def call(name: str, *args: Any) -> Any:
    """Calls `torch.ops.lazyshard.<name>`, unseen by any mode."""
    with _torch_internals.Unobserved():
        return getattr(torch.ops.lazyshard, name).default(*args)


_kernels = torch.library.Library("lazyshard", "IMPL")


def provide(name: str, kernel: Callable[..., None]) -> None:
    """Gives the native library a function to call back."""
    _kernels.impl(name, kernel, "CompositeImplicitAutograd")


call("_register_kernels")  # Claims the dispatch key, or says who has.
