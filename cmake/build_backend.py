"""scikit-build-core's backend, which here compiles only if it can see the torch to compile for.

pip's isolated build cannot. Its wheel holds the sources alone, and the first use compiles them.
"""

import importlib.util
from collections.abc import Callable
from typing import Any

from scikit_build_core import build as _backend


def _with_settings(hook: Callable[..., Any], position: int) -> Callable[..., Any]:
    """`position` is that of the hook's `config_settings`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        given = args[position] if len(args) > position else kwargs.pop("config_settings", None)
        compiles = importlib.util.find_spec("torch") is not None
        settings = {"wheel.cmake": str(compiles).lower(), **(given or {})}
        return hook(*args[:position], settings, *args[position + 1 :], **kwargs)

    return call


build_sdist = _backend.build_sdist
build_wheel = _with_settings(_backend.build_wheel, 1)
build_editable = _with_settings(_backend.build_editable, 1)
prepare_metadata_for_build_wheel = _with_settings(_backend.prepare_metadata_for_build_wheel, 1)
prepare_metadata_for_build_editable = _with_settings(
    _backend.prepare_metadata_for_build_editable, 1
)
get_requires_for_build_wheel = _with_settings(_backend.get_requires_for_build_wheel, 0)
get_requires_for_build_editable = _with_settings(_backend.get_requires_for_build_editable, 0)
