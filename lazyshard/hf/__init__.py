"""Hugging Face's `from_pretrained`, `Trainer` and `Accelerator`, with the model sharded."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from lazyshard.hf._accelerator import Accelerator
    from lazyshard.hf._pretrained import from_pretrained
    from lazyshard.hf._trainer import Trainer

__all__ = ["Accelerator", "Trainer", "from_pretrained"]


def __getattr__(name: str) -> _typing.Any:
    """On demand, since `Accelerator` does not need transformers, which is slow to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        module = _importlib.import_module(f"{__name__}._{name.lower().removeprefix('from_')}")
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in ("accelerate", "transformers"):
            raise
        raise ImportError(
            f"lazyshard: {__name__}.{name} needs {package}. Run `pip install lazyshard[hf]`."
        ) from error
    found = getattr(module, name)
    found.__module__ = __name__
    return found
