"""`Patch`."""

import dataclasses
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from lazyshard._patches.imports import when_imported

Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Patch:
    """Replaces `target`, a dotted name in `module`, with `replace(the original)`.

    `parameters` are the original's first ones, as far as the replacement relies on their names or
    their order. tests/package/test_patches.py compares them.
    """

    module: str
    target: str
    replace: Callable[[Any], Any]
    parameters: tuple[str, ...] = ()
    is_of_old_releases: bool = False  # Its library's current one has no such target.

    def find(self, module: ModuleType) -> tuple[Any, str]:
        """What has the target, and under which name."""
        *path, name = self.target.split(".")
        return functools.reduce(getattr, path, module), name

    def install(self) -> None:
        when_imported(self.module, self._apply)

    def _apply(self, module: ModuleType) -> None:
        try:
            owner, name = self.find(module)
            original = getattr(owner, name)
        except AttributeError as error:
            if self.module.partition(".")[0] != "torch":
                return  # Another library's releases come and go, and not all need it.
            raise RuntimeError(
                f"lazyshard: this torch has no {self.module}.{self.target}, which lazyshard must "
                "adapt. Use a torch that this release of lazyshard supports."
            ) from error
        setattr(owner, name, self.replace(original))
