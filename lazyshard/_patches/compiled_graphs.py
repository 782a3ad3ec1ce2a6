"""Runs Inductor's graphs, whose kernels take raw pointers, on sharded inputs."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from lazyshard._core.scopes import gathered
from lazyshard._core.tensor import full_tensor, is_lazy, is_sharded
from lazyshard._patches.patch import Function


def _run_gathered(run: Callable[..., Any], inputs: list[Any], mutated: set[int]) -> Any:
    """Inductor's kernels get their inputs gathered, and write to copies that are written back."""
    lazy = {i: x for i, x in enumerate(inputs) if isinstance(x, torch.Tensor) and is_lazy(x)}
    if not lazy:
        return run(inputs)
    copies = {i: full_tensor(x) for i, x in lazy.items() if i in mutated and is_sharded(x)}
    for index, whole in copies.items():
        if whole.stride() != lazy[index].stride():
            raise RuntimeError(
                "lazyshard: compiled code cannot write to a strided part of a sharded tensor. "
                "Make that write outside torch.compile."
            )
        inputs[index] = whole
    with gathered(*(x for index, x in lazy.items() if index not in copies)):
        outputs = run(inputs)
    for index, whole in copies.items():
        lazy[index].data.copy_(whole)
    return outputs


def gathering_inputs(run: Function) -> Function:
    @functools.wraps(run)
    def call(graph: Any, inputs: Any) -> Any:
        return _run_gathered(functools.partial(run, graph), inputs, set(graph.mutated_input_idxs))

    return call
