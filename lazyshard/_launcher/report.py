"""The line that the launcher prints at the end.

It goes by way of a file, since the ranks may be children of the process that prints it.
"""

import contextlib
import dataclasses
import os
import sys
import weakref
from pathlib import Path
from typing import Any

import torch
from torch import nn

from lazyshard import _compat, _native
from lazyshard._api.stats import stats
from lazyshard._api.summary import format_size
from lazyshard._core import wrappers
from lazyshard._core.parameter_groups import parameters_of, states_of
from lazyshard._core.tensor import is_sharded

_NOTHING = (
    "lazyshard: warning: nothing was sharded. The program made no DistributedDataParallel, as "
    "happens on one rank. Start it on several, or call lazyshard.shard(model)."
)
_STEPS = 2  # By then an optimizer has made its state, and any that it loaded has been sharded.


@dataclasses.dataclass
class _Bytes:
    whole: int = 0
    held: int = 0

    def add(self, tensor: torch.Tensor) -> None:
        self.whole += tensor.nbytes
        is_split = is_sharded(tensor) and not _native.is_private(tensor)
        parts = len(_native.row_of(tensor)) if is_split else 1
        self.held += -(-tensor.nbytes // parts)


class Report:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._names: list[str] = []
        self._count = self._ranks = self._window = 0
        self._models = _Bytes()
        self._counted: weakref.WeakValueDictionary[int, torch.Tensor] = (
            weakref.WeakValueDictionary()
        )
        self._states: list[_Bytes] = []
        self._steps: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()

    def note_model(self, module: nn.Module) -> None:
        stored = wrappers.inner(module.parameters())
        new = [p for p in stored if is_sharded(p) and id(p) not in self._counted]
        if new and not any(id(p) in self._counted for p in stored):
            self._names.append(type(module).__name__)
            self._window += stats(module).window_bytes
        for parameter in new:
            self._counted[id(parameter)] = parameter
            self._count += parameter.numel()
            self._ranks = max(self._ranks, len(_native.row_of(parameter)))
            self._models.add(parameter)
        self._write()

    @_compat.uncompiled
    def note_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        steps, place = self._steps.get(optimizer, (0, len(self._states)))
        if steps < _STEPS:
            self._steps[optimizer] = steps + 1, place
            parameters, states, owners = states_of(optimizer)
            self._states[place : place + 1] = [state := _Bytes()]
            for owner, tensor in zip(owners, states):
                if is_sharded(parameters[owner]) and _compat.has_own_storage(tensor):
                    state.add(tensor)
            for parameter, carrier in zip(parameters_of(optimizer), parameters):
                if is_sharded(carrier) and parameter.requires_grad:
                    state.add(carrier)  # For its gradient.
            self._write()

    def _write(self) -> None:
        if not self._names:
            return
        parts = [self._models, *self._states]
        whole, held = sum(part.whole for part in parts), sum(part.held for part in parts)
        line = (
            f"lazyshard: sharded {', '.join(self._names)} ({self._count:,} parameters) over "
            f"{self._ranks} rank{'s' * (self._ranks > 1)}. Each held {format_size(held)} of "
            f"parameters, gradients and optimizer state in place of {format_size(whole)}, which "
            f"saved {format_size(whole - held)}, less up to {format_size(self._window)} gathered."
        )
        with contextlib.suppress(OSError):  # A daemon may outlive the launcher and its folder.
            (draft := self._path.with_suffix(f".{os.getpid()}")).write_text(line, "utf-8")
            draft.replace(self._path)


def print_from(path: Path) -> None:
    print(path.read_text("utf-8") if path.exists() else _NOTHING, file=sys.stderr, flush=True)
