"""Converts the tensors inside nested inputs."""

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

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
