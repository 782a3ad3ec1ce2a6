"""Adapts a module that is slow to import only once the program imports it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Watcher(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, adapt: Callable[[Any], None]) -> None:
        self.name, self.adapt, self.searching = name, adapt, False

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:  # type: ignore[override]
        if name != self.name or self.searching:
            return None
        self.searching = True  # The other finders do the finding.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_adapt(module: ModuleType) -> None:
                execute(module)
                self.adapt(module)

            spec.loader.exec_module = execute_then_adapt  # type: ignore[method-assign]
        return spec


def when_imported(name: str, adapt: Callable[[Any], None]) -> None:
    if name in sys.modules:
        adapt(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Watcher(name, adapt))
