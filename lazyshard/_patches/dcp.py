"""Lets torch.distributed.checkpoint save and load each rank's own elements, with no gather."""

import contextlib
import copy
import functools
import inspect
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from lazyshard import _compat, _native
from lazyshard._checkpoint.agreement import check_same_values, identity_of_file
from lazyshard._checkpoint.boxes import Box, boxes_of, has_boxes, loading
from lazyshard._checkpoint.protocol import Parts, as_parts, lending_methods
from lazyshard._core import groups
from lazyshard._core.parameter_groups import parameters_of
from lazyshard._core.scopes import scope_over
from lazyshard._core.tensor import full_tensor, is_lazy, is_sharded
from lazyshard._core.wrappers import peeled, rebuilt
from lazyshard._patches.patch import Function


def _map_leaves(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Over the containers that DCP looks into."""
    if isinstance(value, list):
        return [_map_leaves(item, convert) for item in value]
    if isinstance(value, Mapping):
        converted = {key: _map_leaves(item, convert) for key, item in value.items()}
        if isinstance(value, dict):
            (result := copy.copy(value)).update(converted)
            return result
        return converted
    return convert(value)


def _ranks_saving(process_group: Any = None, no_dist: bool = False, **_: Any) -> set[int]:
    if no_dist or not dist.is_initialized():
        return {groups.global_rank()}
    return set(dist.get_process_group_ranks(process_group or dist.group.WORLD))


def _is_ours(value: object) -> bool:
    """A sharded tensor, or a DTensor of one."""
    return isinstance(value, torch.Tensor) and is_sharded(peeled(value))


def _as_saved(tensor: torch.Tensor, ranks: set[int]) -> torch.Tensor:
    """This rank's parts. If some owners are not saving, it has to read all of the tensor."""
    local = peeled(tensor)
    if not has_boxes(tensor) or _native.is_private(local) or set(_native.row_of(local)) - ranks:
        if not _compat.is_dtensor(tensor):
            return local.data
        tensor = rebuilt(tensor, full_tensor)
    return as_parts(tensor.shape, tensor.dtype, boxes_of(tensor))


def _refuse_private(values: list[Any], ranks: set[int]) -> None:
    """Collective. DCP would keep any one rank's value."""
    sharded = map(peeled, filter(_is_ours, values))
    in_parts = [tensor for tensor in sharded if ranks.issuperset(_native.row_of(tensor))]
    _native.refuse_private(in_parts, len(ranks), "torch.distributed.checkpoint")


class _Marked:
    """A sharded tensor on its way to a save. Being no tensor, it passes `async_save`'s stagers."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor: torch.Tensor | None = tensor
        self._rebuild: tuple[Function, tuple[Any, ...]]

    def copy_to_host(self, ranks: set[int]) -> None:
        tensor, self.tensor = self.tensor, None
        if tensor is None:
            return
        if isinstance(saved := _as_saved(tensor, ranks), Parts):
            boxes = [Box(box.offsets, box.data.to("cpu", copy=True)) for box in saved.boxes]
            self._rebuild = as_parts, (tensor.shape, tensor.dtype, boxes)
        else:
            self._rebuild = torch.detach, (full_tensor(saved).cpu(),)

    def value(self) -> Any:
        return self._rebuild[0](*self._rebuild[1]) if self.tensor is None else self.tensor

    def __deepcopy__(self, memo: Any) -> "_Marked":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """For a saver in another process, or earlier for a stager that pickles."""
        if self.tensor is not None:
            whole = _Marked(self.tensor)
            whole.copy_to_host(ranks=set())
            return whole._rebuild
        return self._rebuild


class _Thread(threading.local):
    marked: tuple[weakref.ref[_Marked], ...] = ()  # By the save that is starting, in order.


_thread = _Thread()


def marking(collect: Function) -> Function:
    """`save` and `async_save` start here, which is not told which ranks take part."""

    @functools.wraps(collect)
    def collect_then_mark(state_dict: Any) -> Any:
        marked = []

        def mark(value: Any) -> Any:
            if _is_ours(value):
                marked.append(value := _Marked(value))
            return value

        state_dict = _map_leaves(collect(state_dict), mark)
        # Or parts that differ would be saved.
        _native.verify([peeled(item.value()) for item in marked])
        _thread.marked = tuple(map(weakref.ref, marked))
        return state_dict

    return collect_then_mark


def copying_own_parts(execute_save: Function) -> Function:
    """`async_save` calls it before it returns, and so before the tensors can change."""

    @functools.wraps(execute_save)
    def copy_then_save(*args: Any, **kwargs: Any) -> Any:
        marked = [item for reference in _thread.marked if (item := reference()) is not None]
        _refuse_private([item.tensor for item in marked], _ranks_saving(**kwargs))
        for item in marked:
            item.copy_to_host(_ranks_saving(**kwargs))
        return execute_save(*args, **kwargs)

    return copy_then_save


def saving_own_parts(save: Function) -> Function:
    @functools.wraps(save)
    def prepare_then_save(*args: Any, **kwargs: Any) -> Any:
        arguments = inspect.signature(save).bind(*args, **kwargs).arguments

        leaves: list[Any] = []
        _map_leaves(arguments["state_dict"], leaves.append)
        marked = [leaf.tensor for leaf in leaves if isinstance(leaf, _Marked)]
        _refuse_private(marked, _ranks_saving(**arguments))

        def prepare(value: Any) -> Any:
            if not isinstance(value, _Marked):
                return value
            value = value.value()
            return _as_saved(value, _ranks_saving(**arguments)) if _is_ours(value) else value

        return save(**arguments | {"state_dict": _map_leaves(arguments["state_dict"], prepare)})

    return prepare_then_save


def staging_whole(stage: Function) -> Function:
    """A stager that the program calls itself copies storages by pointer. For a tensor subclass that
    has none it would save uninitialized memory.
    """

    @functools.wraps(stage)
    def copy_then_stage(self: Any, x: Any, memo: Any, *args: Any, **kwargs: Any) -> Any:
        plain = full_tensor(x) if is_lazy(x) else x
        memo.setdefault(id(memo), []).append(plain)  # The memo goes by id.
        return stage(self, plain, memo, *args, **kwargs)

    return copy_then_stage


def _whole_values(run: Callable[..., None], state: dict[str, Any]) -> Iterator[torch.Tensor]:
    """What the checkpoint has for each sharded tensor."""
    wholes = []

    def stand_in(value: Any) -> Any:
        if _is_ours(value) and has_boxes(value):
            wholes.append(torch.zeros(value.shape, dtype=value.dtype, device="cpu"))
            return wholes[-1]
        return value.clone() if isinstance(value, torch.Tensor) else value

    run(_map_leaves(state, stand_in))
    yield from wholes


def _identity(reader: Any) -> str:
    """Ranks for which it is equal read the same values. Not every reader can tell."""
    with contextlib.suppress(Exception):  # The load itself reports errors.
        if save_id := reader.read_metadata().storage_meta.save_id:
            return f"save {save_id}"
    with contextlib.suppress(Exception):
        return "files " + " ".join(map(identity_of_file, sorted(Path(reader.path).iterdir())))
    return f"{type(reader).__name__} at {getattr(reader, 'path', '')!r}"


def _load(run: Callable[..., None], state: dict[str, Any], reader: Any) -> None:
    leaves: list[Any] = []
    _map_leaves(state, leaves.append)
    if not (ours := [leaf for leaf in leaves if _is_ours(leaf) and has_boxes(leaf)]):
        return run(state)
    sharded = list(map(peeled, ours))
    first_text = functools.partial(_native.first_text, sharded[0], "a load")
    check_same_values(sharded, _identity(reader), lambda: _whole_values(run, state), first_text)
    with lending_methods(ours), loading(sharded):
        run(state)


def loading_own_parts(load: Function) -> Function:
    @functools.wraps(load)
    def load_in_scope(state_dict: Any, storage_reader: Any, *args: Any, **kwargs: Any) -> None:
        _load(
            lambda state: load(state, storage_reader, *args, **kwargs), state_dict, storage_reader
        )

    return load_in_scope


def in_scope(initialize: Function) -> Function:
    """`get_state_dict` makes a fresh optimizer's state by stepping it with zero gradients."""

    @functools.wraps(initialize)
    def initialize_in_scope(optim: torch.optim.Optimizer) -> None:
        parameters = parameters_of(optim)
        steps = not optim.state and all(p.grad is None for p in parameters)
        with scope_over(parameters if steps else []):
            initialize(optim)

    return initialize_in_scope
