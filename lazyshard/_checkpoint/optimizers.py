"""An optimizer's state by parameter name, as FSDP2 and `get_state_dict` have it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from lazyshard import _compat
from lazyshard._checkpoint import packed
from lazyshard._checkpoint.boxes import has_boxes
from lazyshard._checkpoint.stored import Add, Stored, allocate_whole, map_tree
from lazyshard._core import wrappers
from lazyshard._core.names import canonical, unwrapped
from lazyshard._core.parameter_groups import parameters_of
from lazyshard._core.tensor import is_sharded
from lazyshard._module import quantized

_NOT_SETTINGS = {"params", "param_names"}


Owners = dict[str, nn.Module]  # By the prefix of their parameters' names.


def owners_of(module: nn.Module, others: dict[str, nn.Module]) -> Owners:
    return {"": module} | {f"extra.{name}.": other for name, other in others.items()}


def _names_of(owners: Owners, optimizer: torch.optim.Optimizer) -> list[list[str]]:
    """Every name of each of the optimizer's parameters, in its order. Tied ones have several."""
    aliases: dict[int, list[str]] = {}
    for prefix, module in owners.items():
        parameters = dict(module.named_parameters(remove_duplicate=False))
        keys = canonical([*parameters, *module.state_dict()])
        for name, parameter in parameters.items():
            aliases.setdefault(id(parameter), []).append(prefix + keys[name])
    for index, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if id(parameter) not in aliases:
                raise ValueError(
                    f"group {index} of the optimizer has a parameter of shape "
                    f"{list(parameter.shape)} that is not in the model. Pass a module that "
                    "holds them all, or the other modules in `extra`"
                )
    return [aliases[id(p)] for p in parameters_of(optimizer)]


def state_by_name(owners: Owners, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    names = [aliases[0] for aliases in _names_of(owners, optimizer)]
    numbered = map_tree(optimizer.state_dict(), torch.Tensor, packed.described)
    return {
        "state": {names[k] if isinstance(k, int) else k: v for k, v in numbered["state"].items()},
        "param_groups": [
            group | {"params": [names[index] for index in group["params"]]}
            for group in numbered["param_groups"]
        ],
    }


def _candidates(node: Any) -> Iterator[dict[str, Any]]:
    if isinstance(node, dict) and isinstance(node.get("param_groups"), list):
        yield node
    elif isinstance(node, dict | list):
        for item in node.values() if isinstance(node, dict) else node:
            yield from _candidates(item)


class OptimizerLoad:
    """Checks that a checkpoint's state fits an optimizer when it is made, and changes nothing."""

    def __init__(
        self,
        tree: dict[Any, Any],
        owners: Owners,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        found = list(_candidates(tree))
        if len(found) != 1:
            raise ValueError(
                f"the checkpoint has {len(found) or 'no'} optimizers' state, and load takes one. "
                "Load the model alone, or save it with its optimizer"
            )
        self._optimizer = optimizer
        self._parameters = parameters_of(optimizer)
        self._names = _names_of(owners, optimizer)
        saved_groups = found[0]["param_groups"]
        place_of = self._places(saved_groups)
        self._groups = self._match_groups(saved_groups, place_of)
        # DCP turns the numbers of a stock state dict into strings.
        known = place_of | {str(key): place for key, place in place_of.items()}
        self._state = {known.get(k, k): v for k, v in found[0].get("state", {}).items()}
        for entries in self._state.values():
            for node in entries.values() if isinstance(entries, dict) else ():
                packed.class_of(node)

    def _places(self, saved_groups: list[dict[str, Any]]) -> dict[Any, int]:
        """Each saved parameter's place in this optimizer: by name, or else by position."""
        keys = [key for group in saved_groups for key in group.get("params") or ()]
        if not all(isinstance(key, str) for key in keys):
            if len(keys) != len(self._parameters):
                raise ValueError(
                    f"the checkpoint's optimizer has {len(keys)} parameters, and this one "
                    f"{len(self._parameters)}. Make it as it was made then"
                )
            return {key: place for place, key in enumerate(keys)}
        places = {name: place for place, names in enumerate(self._names) for name in names}
        found = {}
        for key, bare in canonical(keys).items():
            place = places.get(unwrapped(key), places.get(bare))
            if place is None:
                raise ValueError(
                    f"the checkpoint's optimizer has '{bare}', and this one does not. Make it as "
                    "it was made then, or load the model alone"
                )
            found[key] = place
        return found

    def _match_groups(
        self, saved_groups: list[dict[str, Any]], place_of: dict[Any, int]
    ) -> list[dict[str, Any]]:
        group_of = {place_of[key]: g for g in saved_groups for key in g.get("params") or ()}
        groups, start = [], 0
        for group in self._optimizer.param_groups:
            places = list(range(start, start := start + len(group["params"])))
            for place in places:
                if place not in group_of or group_of[place] is not group_of[places[0]]:
                    where = "in another group" if place in group_of else "not"
                    raise ValueError(
                        f"'{self._names[place][0]}' is {where} in the checkpoint's optimizer. Make "
                        "the optimizer as it was made then, or load the model alone"
                    )
            saved = group_of[places[0]] if places else {}
            settings = {key: value for key, value in saved.items() if key not in _NOT_SETTINGS}
            lacking = self._optimizer.defaults.keys() - settings.keys()
            if lacking and (foreign := settings.keys() - group.keys() - {"initial_lr"}):
                raise ValueError(
                    f"the checkpoint's optimizer is not a {type(self._optimizer).__name__}: it has "
                    f"'{min(foreign)}' and lacks '{min(lacking)}'. Load the model alone"
                )
            groups.append(group | settings | {"params": places})
        return groups

    def _allocate_entry(self, parameter: torch.Tensor, name: str, node: Any, add: Add) -> Any:
        carrier = wrappers.carrier_of(parameter)
        is_tensor = isinstance(node, Stored) and node.shape
        if is_tensor and node.shape == parameter.shape and not wrappers.is_wrapper(carrier):
            old = self._optimizer.state.get(parameter, {}).get(name)
            if has_boxes(old) and (old.shape, old.dtype) == (node.shape, node.dtype):
                return add(node, old)
            if is_sharded(carrier) or _compat.is_dtensor(parameter):
                local = torch.empty_like(carrier, dtype=node.dtype)
                return add(node, wrappers.placed_like(parameter, local))

        def beside(stored: Stored) -> torch.Tensor:
            tensor = torch.zeros(stored.shape, dtype=stored.dtype, device=parameter.device)
            quantized.shard_codes(parameter, tensor)
            return add(stored, tensor)

        if packed.class_of(node):
            return packed.restored(node, beside)
        return allocate_whole(node, add)

    def allocate(self, add: Add) -> None:
        """Inside a collective scope."""

        def entry(place: Any, name: str, node: Any) -> Any:
            if not isinstance(place, int):
                return allocate_whole(node, add)
            return self._allocate_entry(self._parameters[place], name, node, add)

        state = {
            place: {name: entry(place, name, node) for name, node in entries.items()}
            if isinstance(entries, dict)
            else allocate_whole(entries, add)
            for place, entries in self._state.items()
        }
        groups = [allocate_whole(group, add) for group in self._groups]
        self._loaded = {"state": state, "param_groups": groups}

    def finish(self) -> None:
        self._optimizer.load_state_dict(self._loaded)
