"""Lets `torch.save` read sharded tensors one at a time, as it comes to write each.

The file is the usual one: each storage is tagged with its tensor's device.
"""

import functools
import threading
import types
from typing import Any

import torch

from lazyshard import _compat
from lazyshard._core.tensor import is_lazy
from lazyshard._module import host_copies
from lazyshard._patches.patch import Function
from lazyshard._patches.tensor_methods import stand_in


class _Save:
    """The pickle gets a blank for each sharded tensor, and the archive gets the values."""

    def __init__(self, archive: Any) -> None:
        self._archive = archive
        self._blanks: dict[Any, torch.Tensor] = {}  # By view, so that tied tensors stay tied.
        self.sources: dict[int, torch.Tensor] = {}  # By the blank's storage.

    def blank_for(self, tensor: torch.Tensor) -> torch.Tensor:
        if (
            key := (_compat.view_id(tensor), tensor.is_conj(), tensor.is_neg())
        ) not in self._blanks:
            self._blanks[key] = blank = host_copies.blank_like(tensor)
            self.sources[_compat.storage_id(blank)] = tensor
        return self._blanks[key].detach()

    def write_record(self, name: str, data: Any, size: int) -> None:
        if (source := self.sources.get(getattr(data, "_cdata", 0))) is not None:
            data = host_copies.read(source).untyped_storage()
            assert data.nbytes() >= size
        self._archive.write_record(name, data, size)

    def clear(self) -> None:
        self._archive, self._blanks, self.sources = None, {}, {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._archive, name)


class _Thread(threading.local):
    save: _Save | None = None


_thread = _Thread()


def _tag_of(storage: Any) -> str | None:
    source = _thread.save.sources.get(storage._cdata) if _thread.save else None
    return None if source is None else str(source.device)


def _reads_nothing(tensor: torch.Tensor) -> bool:
    """Whether it is reduced by torch's own code alone. A subclass's might look at the values."""
    hooks = {"__reduce_ex__", "__reduce__", "__getstate__"}
    kinds = getattr(tensor, "_plain_parameter_type", type(tensor)).__mro__
    own = torch.nn.Parameter.__mro__
    return all(kind in own or hooks.isdisjoint(vars(kind)) for kind in kinds)


def _with_blanks(pickler: Any, save: _Save, protocol: int) -> type:
    """Only this pickler sees blanks. Anything else that reduces a tensor meanwhile gets values."""

    class Pickler(pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, torch.Tensor) and is_lazy(value):
                copy_of = save.blank_for if _reads_nothing(value) else host_copies.read
                return stand_in(value, copy_of).__reduce_ex__(protocol)
            return getattr(super(), "reducer_override", lambda _: NotImplemented)(value)

    return Pickler


def streaming(write: Function) -> Function:
    torch.serialization.register_package(-7, _tag_of, lambda storage, location: None)

    @functools.wraps(write)
    def write_one_by_one(
        obj: Any, zip_file: Any, pickle_module: Any, pickle_protocol: int, *args: Any, **kwargs: Any
    ) -> Any:
        outer, _thread.save = _thread.save, (save := _Save(zip_file))
        try:
            pickler = _with_blanks(pickle_module.Pickler, save, pickle_protocol)
            module = types.SimpleNamespace(Pickler=pickler)
            return write(obj, save, module, pickle_protocol, *args, **kwargs)
        finally:
            _thread.save = outer
            save.clear()  # The class above lasts until a collection.

    return write_one_by_one
