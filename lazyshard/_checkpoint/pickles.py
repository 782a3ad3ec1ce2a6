"""Reads and writes the pickles in a checkpoint, without running code from one."""

import enum
import hashlib
import io
import pickle
import re
import sys
import types
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import TensorProperties

from lazyshard import _native

_DCP = "torch.distributed.checkpoint"
_INDEX_GLOBALS = {
    f"{_DCP}.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    f"{_DCP}.filesystem": {"_StorageInfo"},
    "torch": {"Size", *(n for n, value in vars(torch).items() if type(value) is torch.dtype)},
    "torch.serialization": {"_get_layout"},
    "collections": {"OrderedDict"},
}


class _Properties(TensorProperties):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[:5])  # torch 2.15 added the strides, which earlier ones refuse.


class _Unused:
    """Stands for whatever else a writer has put into the index, such as its path."""

    def __init__(self, *_: Any, **__: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...

    def __setitem__(self, key: Any, value: Any) -> None: ...


def _member(owner: Any, name: str) -> Any:
    """Some releases of Python pickle an enum's member as a call of `getattr`."""
    return owner[name] if isinstance(owner, enum.EnumMeta) else _Unused()


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (TensorProperties.__module__, "TensorProperties"):
            return _Properties
        if (module, name) == ("builtins", "getattr"):
            return _member
        is_known = name in _INDEX_GLOBALS.get(module, ())
        return super().find_class(module, name) if is_known else _Unused


def read_index(path: Path) -> Any:
    """DCP's metadata, also as a later torch has written it."""
    with open(path, "rb") as file:
        return _IndexReader(file).load()


def _numpy_makers() -> list[Any]:
    """A learning rate is often one of NumPy's scalars, and a sampler's state one of its arrays.

    NumPy's own way to unpickle those would take any bytes for pointers.
    """
    if (numpy := sys.modules.get("numpy")) is None:
        return []
    return [numpy.array, numpy.zeros, *{numpy.dtype(code).type for code in "?bhilqBHILQefdFDU"}]


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value).__module__ != "numpy" or isinstance(value, type):
            return NotImplemented
        array, zeros, *scalars = _numpy_makers()
        if type(value) in scalars:
            return type(value), (value.item(),)
        if type(value).__name__ != "ndarray" or value.dtype.type not in scalars:
            return NotImplemented
        if value.size == 0:
            return zeros, (value.shape, value.dtype.str)
        return array, (value.tolist(), value.dtype.str)


def write_value(key: str, value: Any, must_be_plain: bool) -> io.BytesIO:
    """If it `must_be_plain`, raises unless `read_value` reads the result."""
    plain: Any = types.SimpleNamespace(__name__="pickle", Pickler=_PlainPickler)
    try:
        torch.save(value, data := io.BytesIO(), plain if must_be_plain else pickle)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise ValueError(f"'{key}' cannot be pickled ({error}). Use plain values") from error
    if must_be_plain:
        try:
            read_value(key, io.BytesIO(data.getvalue()))
        except pickle.UnpicklingError as error:
            raise ValueError(str(error)) from error
    return data


def read_value(key: str, data: io.BytesIO) -> Any:
    """Raises `pickle.UnpicklingError` for what only code could restore."""
    allowed = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([g for g in _numpy_makers() if g not in allowed]):
            return torch.load(data, weights_only=True)
    except pickle.UnpicklingError as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise pickle.UnpicklingError(
            f"'{key}' holds {found[1] if found else 'an object'}, which "
            "torch.load(weights_only=True) does not read. Use plain values, or name its class in "
            "torch.serialization.add_safe_globals"
        ) from error


def digest_of(value: Any) -> str:
    """Equal on two ranks if their values are. Their pickles may differ all the same."""
    if isinstance(value, torch.Tensor):
        dense = value.dequantize() if value.is_quantized else value.to_dense()
        parts = [str(value.dtype), str(value.shape), str(_native.fingerprint(dense))]
    elif isinstance(value, dict):
        parts = [digest_of(item) for item in value.items()]
    elif isinstance(value, set | frozenset):
        parts = sorted(map(digest_of, value))
    elif isinstance(value, list | tuple) and not all(type(item) is int for item in value):
        parts = [digest_of(item) for item in value]
    else:
        parts = [pickle.dumps(value).hex()]
    parts.append(type(value).__name__)
    return hashlib.blake2s(" ".join(parts).encode(), digest_size=8).hexdigest()


class Opaque:
    """A value that is stored as one pickle. DCP would take dicts and lists apart."""

    def __init__(self, value: Any) -> None:
        self.value = value
