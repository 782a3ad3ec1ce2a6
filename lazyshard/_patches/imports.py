"""Adapts a module that is slow to import only once the program imports it."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Adapter = Callable[[ModuleType], None]


class _Watcher(importlib.abc.MetaPathFinder):
    """It is in `sys.meta_path` while any module is awaited."""

    def __init__(self) -> None:
        self.awaited: dict[str, list[Adapter]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:  # type: ignore[override]
        if name not in self.awaited or name in self._searching:
            return None
        self._searching.add(name)  # The other finders do the finding.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_then_adapt(module: ModuleType) -> None:
                execute(module)
                for adapt in self.awaited.pop(name, ()):
                    adapt(module)
                if not self.awaited and self in sys.meta_path:
                    sys.meta_path.remove(self)

            spec.loader.exec_module = execute_then_adapt  # type: ignore[method-assign]
        return spec


_watcher = _Watcher()


def when_imported(name: str, adapt: Adapter) -> None:
    if name in sys.modules:
        adapt(sys.modules[name])
        return
    _watcher.awaited.setdefault(name, []).append(adapt)
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
