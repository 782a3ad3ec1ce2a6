"""Lets safetensors and `save_pretrained` read sharded tensors one at a time, as they write each.

The files are the usual ones.
"""

import contextlib
import copy
import dataclasses
import functools
import json
import os
import sys
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from lazyshard import _compat
from lazyshard._core import nested
from lazyshard._core.tensor import is_sharded
from lazyshard._module import host_copies
from lazyshard._patches.patch import Function

Tensors = dict[str, torch.Tensor]

_SOURCE = "_lazyshard_source"  # Of a promise: a tensor on the meta device that is made when read.


@dataclasses.dataclass(eq=False)
class _Source:
    make: Callable[[], Tensors]  # Gives the values of several promises.


def _promises(forms: Tensors, make: Callable[[], Tensors]) -> Tensors:
    source = _Source(make)
    promises = {k: torch.empty(t.shape, dtype=t.dtype, device="meta") for k, t in forms.items()}
    for name, promise in promises.items():
        setattr(promise, _SOURCE, (source, name))
    return promises


def _is_unread(value: object) -> bool:
    return is_sharded(value) or (isinstance(value, torch.Tensor) and hasattr(value, _SOURCE))


def _read(tensor: torch.Tensor) -> torch.Tensor:
    if hasattr(tensor, _SOURCE):
        source, name = getattr(tensor, _SOURCE)
        value: torch.Tensor = source.make()[name]
        return value
    return host_copies.read(tensor) if is_sharded(tensor) else tensor


def _blanks_for(tensors: Tensors) -> Tensors:
    """For code that looks at addresses and shapes, and reads nothing."""
    blanks: dict[Any, torch.Tensor] = {}  # Tied tensors stay tied.

    def blank_for(tensor: torch.Tensor) -> torch.Tensor:
        return blanks.setdefault(_compat.view_id(tensor), host_copies.blank_like(tensor))

    return {name: blank_for(t) if _is_unread(t) else t for name, t in tensors.items()}


# safetensors.


class _Unread(dict[str, Any]):
    """What its native writer would get, if any tensor had been read."""

    def __init__(self, tensors: Tensors, flatten: Callable[[Tensors], Any]) -> None:
        self.tensors, self.flatten = tensors, flatten


def leaving_unread(flatten: Function) -> Function:
    @functools.wraps(flatten)
    def check_only(tensors: Any, *args: Any) -> Any:
        if not (isinstance(tensors, dict) and any(map(_is_unread, tensors.values()))):
            return flatten(tensors, *args)
        import safetensors.torch

        # Its own refusals, of ties and of strides. Older releases copy here, so none gets values.
        check = getattr(safetensors.torch, "_evaluate_tensors_for_save", lambda tensors: None)
        check(_blanks_for(tensors))
        return _Unread(tensors, lambda values: flatten(values, *args))

    return check_only


def reading_all(serialize: Function) -> Function:
    """For `safetensors.torch.save`, whose result is whole anyway."""

    @functools.wraps(serialize)
    def read_then_serialize(data: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(data, _Unread):
            data = data.flatten({name: _read(t).contiguous() for name, t in data.tensors.items()})
        return serialize(data, *args, **kwargs)

    return read_then_serialize


def _header_of(tensors: Tensors, metadata: dict[str, str] | None) -> tuple[bytes, dict[str, int]]:
    """And where each tensor starts after it. safetensors writes it, as for empty tensors."""
    import safetensors.torch

    empty = {k: torch.empty((0, *t.shape), dtype=t.dtype, device="cpu") for k, t in tensors.items()}
    header = json.loads(safetensors.torch.save(empty, metadata)[8:])
    starts, end = {}, 0
    for name in sorted(tensors, key=lambda name: -tensors[name].element_size()):  # So all align.
        starts[name], end = end, end + tensors[name].nbytes
        header[name] |= {"shape": header[name]["shape"][1:], "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, starts


def _write(path: Path, tensors: Tensors, metadata: dict[str, str] | None) -> None:
    with _compat.Unobserved():
        header, starts = _header_of(tensors, metadata)
    by_source: dict[Any, list[str]] = {}
    for name, tensor in tensors.items():
        by_source.setdefault(getattr(tensor, _SOURCE, [name])[0], []).append(name)
    with open(path, "xb") as file:

        def put(name: str, value: torch.Tensor) -> None:
            file.seek(len(header) + starts[name])
            with _compat.Unobserved():
                flat = value.detach().cpu().resolve_conj().resolve_neg().contiguous().view(-1)
                file.write(flat.view(torch.uint8).numpy().data if flat.numel() else b"")

        file.write(header)
        for source, names in by_source.items():
            made = source.make() if isinstance(source, _Source) else {}
            for name in names:
                put(
                    name, made[getattr(tensors[name], _SOURCE)[1]] if made else _read(tensors[name])
                )
            del made


def streaming(serialize_file: Function) -> Function:
    @functools.wraps(serialize_file)
    def write_one_by_one(data: Any, filename: Any, metadata: Any = None) -> Any:
        if not isinstance(data, _Unread):
            return serialize_file(data, filename, metadata=metadata)
        unfinished = Path(filename).with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            _write(unfinished, data.tensors, metadata)
            os.replace(unfinished, filename)
        finally:
            unfinished.unlink(missing_ok=True)
        return None

    return write_one_by_one


# Code that finds ties by address.


def on_blanks(find_ties: Function) -> Function:
    return functools.wraps(find_ties)(
        lambda state_dict, **kwargs: find_ties(_blanks_for(state_dict), **kwargs)
    )


def identifying(identify: Function) -> Function:
    @functools.wraps(identify)
    def identity(tensor: torch.Tensor) -> Any:
        if is_sharded(tensor):
            return tensor.device, _compat.storage_id(tensor), tensor.untyped_storage().nbytes()
        return identify(tensor)

    return identity


# Transformers.


class _Thread(threading.local):
    is_streaming = False


_thread = _Thread()


def can_stream(save_pretrained: Function) -> bool:
    """Whether every step of that method, as far as it takes addresses, is adapted here."""
    module = sys.modules.get(save_pretrained.__module__)
    return save_pretrained.__module__ == "diffusers.models.modeling_utils" or (
        save_pretrained.__module__ == "transformers.modeling_utils"
        and hasattr(module, "remove_tied_weights_from_state_dict")
    )


def is_streaming() -> bool:
    return _thread.is_streaming


@contextlib.contextmanager
def while_streaming() -> Iterator[None]:
    outer, _thread.is_streaming = _thread.is_streaming, True
    try:
        yield
    finally:
        _thread.is_streaming = outer


def _contiguous(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_contiguous() or not _thread.is_streaming:
        return tensor
    return _promises({"": tensor}, lambda: {"": host_copies.read(tensor)})[""]


def untying_blanks(untie: Function) -> Function:
    @functools.wraps(untie)
    def untie_unread(state_dict: Tensors, model: Any) -> Any:
        if not any(map(is_sharded, state_dict.values())):
            return untie(state_dict, model)
        kept = untie(_blanks_for(state_dict), model)
        return {
            name: _contiguous(state_dict[name]) if is_sharded(state_dict[name]) else value
            for name, value in kept.items()
        }

    return untie_unread


_CUTS = {"Chunk", "Split", "SplitModulelist", "Transpose"}  # Conversions that compute nothing.


class _KeepingViews(torch.overrides.TorchFunctionMode):
    """So each part is copied as it is written, and not all of them beside the whole."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is torch.Tensor.contiguous else func(*args, **(kwargs or {}))


def converting_later(convert: Function) -> Function:
    """A model whose layout is not its files', as with fused experts, is converted back to save.

    Other callers of the conversion get values, since only a streaming `save_pretrained` is known to
    hand its results straight to safetensors.
    """

    @functools.wraps(convert)
    def promise(self: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = dict(self.collected_tensors)
        has_unread = any(_is_unread(tensor) for tensors in inputs.values() for tensor in tensors)
        if not (_thread.is_streaming and has_unread):
            return convert(self, *args, **kwargs)

        def run(replace: nested.Convert) -> Tensors:
            twin = copy.copy(self)
            twin.collected_tensors = {k: [*map(replace, tensors)] for k, tensors in inputs.items()}
            only_cuts = all(type(op).__name__ in _CUTS for op in self.operations)
            with _KeepingViews() if only_cuts else contextlib.nullcontext():
                made = convert(twin, *args, **kwargs)
            return {k: value[0] if isinstance(value, list) else value for k, value in made.items()}

        try:
            forms = run(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"))
        except (NotImplementedError, RuntimeError):  # It looks at values, as a quantizer may.
            forms = run(lambda tensor: _read(tensor).cpu())
        return _promises(forms, lambda: run(lambda tensor: _read(tensor).cpu()))

    return promise
