"""What a compiled library depends on: the sources, torch, the system and the CUDA toolkit."""

import functools
import hashlib
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[1]
OLDEST_TORCH, NEWEST_TORCH = (2, 11), (2, 16)
TESTED_TORCH = "torch {}.{} to {}.{}".format(*OLDEST_TORCH, *NEWEST_TORCH)

_SOURCES = ["CMakeLists.txt", "cmake", "csrc", "dispatch", "ops"]
_SUFFIXES = {"", ".txt", ".cmake", ".in", ".h", ".cpp", ".cu"}


class BuildError(ImportError):
    """There is no library for this torch and none can be made. The message names the fix."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"lazyshard: {problem}")


class Target:
    """This process's. Making one refuses a system or a torch that lazyshard cannot run on."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise BuildError(f"it runs on Linux alone, and this is {sys.platform}.")
        try:
            import torch
        except ModuleNotFoundError as error:
            raise BuildError(
                f"{sys.executable} cannot import torch ({error}). lazyshard uses the one that you "
                f"choose, so install {TESTED_TORCH} first."
            ) from None
        self.torch_version = str(torch.__version__)
        self.torch_release = tuple(map(int, self.torch_version.split(".")[:2]))
        if self.torch_release < OLDEST_TORCH:
            raise BuildError(f"this is torch {self.torch_version}. Install {TESTED_TORCH}.")
        if not torch.distributed.is_available():
            raise BuildError("this torch was built without torch.distributed. Install another.")
        self.torch_root = Path(torch.__file__).parent.resolve()
        # It has the commit and the accelerator: two builds of one version can differ in ABI.
        self.torch_build = (self.torch_root / "version.py").read_bytes()
        self.cuda = (os.environ.get("LAZYSHARD_CUDA", "").strip() or "AUTO").upper()
        if self.cuda not in ("AUTO", "ON", "OFF"):
            raise BuildError(f"LAZYSHARD_CUDA must be AUTO, ON or OFF, not {self.cuda!r}.")
        self._uses_toolkit = self.cuda != "OFF" and torch.version.cuda is not None
        # A wheel carries the sources. In a checkout they are beside the package.
        self.sources = PACKAGE / "src" if (PACKAGE / "src").is_dir() else PACKAGE.parent

    @functools.cached_property
    def nvcc(self) -> str | None:
        if not self._uses_toolkit:
            return None
        if named := os.environ.get("CUDACXX"):
            return shutil.which(named)
        homes = filter(None, map(os.environ.get, ["CUDA_HOME", "CUDA_PATH"]))
        places = [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]
        return next(filter(None, map(shutil.which, places)), None)

    @functools.cached_property
    def toolkit(self) -> str | None:
        """The version of `nvcc`, if there is one that runs."""
        if self.nvcc is None:
            return None
        output = subprocess.run([self.nvcc, "--version"], capture_output=True).stdout
        version = re.search(rb"\bV(\d[\d.]*)", output)
        return version[1].decode() if version else None

    @functools.cached_property
    def key(self) -> str:
        """A name for all of it but the toolkit."""
        # The library remembers torch's folder, for programs that load it without Python.
        system = self.torch_root, platform.machine(), platform.libc_ver()
        digest = hashlib.sha256(repr((self.torch_build, system, self.cuda == "OFF")).encode())
        for root in (self.sources / name for name in _SOURCES):
            for path in sorted([root, *root.rglob("*")]):
                if path.suffix in _SUFFIXES and path.is_file():
                    name = path.relative_to(self.sources).as_posix()
                    digest.update(repr((name, path.read_bytes())).encode())
        return "torch{}.{}-{}".format(*self.torch_release, digest.hexdigest()[:16])
