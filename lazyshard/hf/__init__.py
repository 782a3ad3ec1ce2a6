"""Drop-in subclasses of Hugging Face's `Trainer` and `Accelerator` that shard the model."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from lazyshard.hf._accelerator import Accelerator
    from lazyshard.hf._trainer import Trainer

__all__ = ["Accelerator", "Trainer"]


def __getattr__(name: str) -> type:
    """On demand, since `Accelerator` does not need transformers, which is slow to import."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        cls: type = getattr(_importlib.import_module(f"{__name__}._{name.lower()}"), name)
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in ("accelerate", "transformers"):
            raise
        raise ImportError(
            f"lazyshard: {__name__}.{name} needs {package}. Run `pip install lazyshard[hf]`."
        ) from error
    cls.__module__ = __name__
    return cls
