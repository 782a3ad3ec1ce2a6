"""`to_device`, and the walk over nested inputs that it shares with mixed precision."""

import collections
import copy
import dataclasses
import functools
import types
from collections.abc import Callable, MutableMapping
from typing import Any, TypeVar

import torch
from torch.nn.utils.rnn import PackedSequence

from lazyshard import _torch_internals

T = TypeVar("T")
Convert = Callable[[torch.Tensor], torch.Tensor]

_SEQUENCES = (list, tuple, set, frozenset, collections.deque, collections.UserList)


def _rebuilt(container: Any, items: list[Any]) -> Any:
    if hasattr(container, "_fields") and isinstance(container, tuple):
        return type(container)._make(items)  # type: ignore[attr-defined]
    if type(container) is list or isinstance(container, (tuple, set, frozenset)):
        return type(container)(items)
    result = copy.copy(container)
    for index, item in enumerate(items):
        result[index] = item
    return result


def _is_same(new: Any, old: Any) -> bool:
    """torch.compile cannot tell that of containers, so there they are always rebuilt."""
    is_container = isinstance(old, (*_SEQUENCES, dict))
    return not (is_container and torch.compiler.is_compiling()) and new is old


def map_tensors(value: Any, convert: Convert) -> Any:
    """Containers keep their type, and their identity too if nothing in them changes."""
    if isinstance(value, torch.Tensor):
        return convert(value)
    if isinstance(value, PackedSequence):  # Its batch_sizes must stay on the CPU.
        data, *indices = map_tensors((value.data, *value[2:]), convert)
        return type(value)(data, value.batch_sizes, *indices)
    if isinstance(value, _SEQUENCES):
        items = [map_tensors(item, convert) for item in value]
        return (
            value if all(_is_same(a, b) for a, b in zip(items, value)) else _rebuilt(value, items)
        )
    if isinstance(value, types.MappingProxyType):
        return types.MappingProxyType(map_tensors(dict(value), convert))
    is_mapping = isinstance(value, (dict, MutableMapping))
    if is_mapping:
        before = dict(value.items())
    elif isinstance(value, types.SimpleNamespace):
        before = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        before = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
    else:
        return value
    after = {key: map_tensors(item, convert) for key, item in before.items()}
    changed = [key for key, item in before.items() if not _is_same(after[key], item)]
    if not changed or type(value) is dict:
        return after if changed else value
    result = copy.copy(value)
    for key in changed:
        if is_mapping:
            result[key] = after[key]
        else:
            object.__setattr__(result, key, after[key])  # It may be frozen.
    return result


def map_each_once(value: Any, convert: Convert) -> Any:
    """A tensor that appears twice is still one tensor afterwards, as self-attention expects."""
    done: list[tuple[torch.Tensor, torch.Tensor]] = []

    def convert_once(tensor: torch.Tensor) -> torch.Tensor:
        for before, after in done[-16:]:
            if before is tensor:
                return after
        done.append((tensor, convert(tensor)))
        return done[-1][1]

    return map_tensors(value, convert_once)


@functools.cache
def _copy_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def _upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """The copy does not wait for what the training stream still has to do."""
    with _copy_stream(device) as side:
        moved = tensor.to(device)
    current = torch.accelerator.current_stream(device)
    current.wait_stream(side)
    with _torch_internals.Unobserved():
        moved.record_stream(current)
    return moved


def to_device(inputs: T, device: torch.device | str | int) -> T:
    """Moves the tensors in `inputs`, from the host to an accelerator on a side stream.

    Lists, tuples, sets, mappings, named tuples and dataclasses keep their type, and a
    `PackedSequence` keeps its `batch_sizes` on the CPU. Anything else is passed on as it is.
    """
    target = torch.device(device)

    def move(tensor: torch.Tensor) -> torch.Tensor:
        is_upload = target.type not in ("cpu", "meta") and tensor.is_cpu
        if not is_upload or tensor.layout != torch.strided or _torch_internals.is_tracing():
            return tensor.to(target)
        index = torch.accelerator.current_device_index() if target.index is None else target.index
        return _upload(tensor, torch.device(target.type, index))

    moved: T = map_each_once(inputs, move)
    return moved
