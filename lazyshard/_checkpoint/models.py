"""Finds a model in a checkpoint, checks that it fits, and loads what is not filled in place."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lazyshard import _compat
from lazyshard._checkpoint import packed
from lazyshard._checkpoint.boxes import has_boxes
from lazyshard._checkpoint.stored import Add, Stored, allocate_whole
from lazyshard._core.names import canonical
from lazyshard._core.wrappers import holds_shards, inner
from lazyshard._module import quantized

_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def _state_dicts(node: Any) -> Iterator[dict[str, Any]]:
    """Every dict that could be a model's, wherever it is nested."""
    if isinstance(node, dict) and "param_groups" not in node:
        yield {key: item for key, item in node.items() if isinstance(key, str)}
        for item in node.values():
            yield from _state_dicts(item)


def _spellings(saved: dict[str, Any], module: nn.Module) -> Iterator[dict[str, Any]]:
    """`saved` under the names that the model might have for its keys."""
    bare = {name: saved[key] for key, name in canonical(saved).items()}
    yield bare
    # Hugging Face, with or without a head.
    if prefix := getattr(module, "base_model_prefix", None):
        for old, new in _OLD_NORM_NAMES.items():
            bare = {name.replace(old, new): item for name, item in bare.items()}
        yield bare
        yield {f"{prefix}.{name}": item for name, item in bare.items()}
        start = f"{prefix}."
        yield {
            name.removeprefix(start): item for name, item in bare.items() if name.startswith(start)
        }


def _is_harmless(key: str, module: nn.Module) -> bool:
    """Hugging Face checkpoints hold buffers that their models no longer save."""
    if not hasattr(module, "base_model_prefix"):
        return False
    if any(re.search(p, key) for p in _compat.keys_to_ignore_on_load(module)):
        return True
    owner, _, name = key.rpartition(".")
    try:
        return name not in _compat.own_parameters(module.get_submodule(owner))
    except AttributeError:
        return False


def _has_any_form(name: str) -> bool:
    return name.endswith("_extra_state") or quantized.is_settings_key(name)


def _some(keys: list[str]) -> str:
    more = f" and {len(keys) - 3} more" if len(keys) > 3 else ""
    return ", ".join(f"'{key}'" for key in keys[:3]) + more


def _identity(value: Any) -> Any:
    """Equal for tied entries."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return object()
    return _compat.view_id(inner([value])[0])


def _find_model(tree: dict[Any, Any], module: nn.Module, keys: Iterable[str]) -> dict[str, Any]:
    wanted = set(canonical(keys).values())
    options = [named for saved in _state_dicts(tree) for named in _spellings(saved, module)]
    return max(options, key=lambda named: len(wanted & named.keys()), default={})


def _as_stored(entries: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
    """A quantized weight's inner tensors in place of it, unless it was saved as one tensor."""
    flat: dict[str, Any] = {}
    for name, bare in canonical(entries).items():
        entry = {name: entries[name]}
        flat |= entry if bare in saved else packed.flattened(entry)
    return flat


def _match(
    saved: dict[str, Any], module: nn.Module, entries: dict[str, Any], path: Path
) -> dict[str, Any]:
    """What the checkpoint has for each entry of the model's state dict. Tied ones get it once."""
    bare = canonical(entries)
    wanted = set(bare.values())
    identities = {name: _identity(value) for name, value in entries.items()}
    first_names = {identities[name]: name for name in reversed(entries) if bare[name] in saved}
    missing = [bare[name] for name in entries if identities[name] not in first_names]
    if missing:
        raise ValueError(f"{path} lacks {_some(missing)}. Build the model as it was saved")
    extra = [k for k, item in saved.items() if k not in wanted and isinstance(item, Stored)]
    if extra := [key for key in extra if not _is_harmless(key, module)]:
        raise ValueError(
            f"{path} has {_some(extra)}, and the model does not. Build it as it was saved"
        )
    for name, value in entries.items():
        stored = saved.get(bare[name])
        if not isinstance(value, torch.Tensor) or stored is None or _has_any_form(name):
            continue
        if value.is_meta:
            raise ValueError(
                f"'{bare[name]}' is on the meta device. Call shard(model, device=...) first"
            )
        if not isinstance(stored, Stored) or stored.shape != value.shape:
            found = list(stored.shape) if isinstance(stored, Stored) else "no tensor"
            raise ValueError(
                f"'{bare[name]}' is {found} in {path} but {list(value.shape)} in the model. "
                "Build the model as it was saved"
            )
    return {name: saved[bare[name]] for name in first_names.values()}


class ModelLoad:
    """Checks that a checkpoint's state fits a model when it is made, and changes nothing."""

    def __init__(self, tree: dict[Any, Any], module: nn.Module, path: Path) -> None:
        self._module = module
        self._entries = entries = module.state_dict()
        saved = _find_model(tree, module, entries | packed.flattened(entries))
        self._flat = _as_stored(entries, saved)
        self._saved = _match(saved, module, self._flat, path)

    def allocate(self, add: Add) -> None:
        for name in [name for name in self._flat if name in self._saved]:
            value = self._flat[name]
            in_place = isinstance(value, torch.Tensor) and not _has_any_form(name)
            if in_place and (has_boxes(value) or not holds_shards(value)):
                add(self._saved[name], value)
            else:
                self._entries[name] = allocate_whole(self._saved[name], add)

    def finish(self) -> None:
        quantized.load_scales(self._module, self._entries)
        with quantized.scales_on_weights(self._module):
            self._module.load_state_dict(self._entries)  # For its hooks and extra state.
