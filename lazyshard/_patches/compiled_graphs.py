"""Runs Inductor's graphs, whose kernels take raw pointers, on sharded inputs."""

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from lazyshard import _compat
from lazyshard._core.scopes import Pins, gathered
from lazyshard._core.tensor import full_tensor, is_lazy, is_sharded
from lazyshard._module import registry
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
    scratch = [lazy[index] for index in lazy.keys() & mutated - copies.keys()]
    pins = Pins([x for index, x in lazy.items() if index not in mutated], writable=False)
    try:
        with gathered(*scratch) if scratch else contextlib.nullcontext():
            outputs = run(inputs)
    finally:
        pins.release()
    for index, whole in copies.items():
        lazy[index].data.copy_(whole)
    return outputs


def gathering_inputs(run: Function) -> Function:
    @functools.wraps(run)
    def call(graph: Any, inputs: Any) -> Any:
        return _run_gathered(functools.partial(run, graph), inputs, set(graph.mutated_input_idxs))

    return call


def without_cuda_graphs(compile_graph: Function) -> Function:
    """A replay would skip the gathers. Under DDP the compiler is shown only fakes of the inputs."""

    @functools.wraps(compile_graph)
    def compile_plainly(self: Any, graph: Any, inputs: Any, **kwargs: Any) -> Any:
        from torch._inductor import config

        tensors = [x for x in (*inputs, *graph.parameters()) if isinstance(x, torch.Tensor)]
        has_sharded = any(map(is_lazy, tensors)) or (
            any(map(_compat.is_fake, tensors)) and any(True for _ in registry.live())
        )
        if has_sharded and self.config.get("triton.cudagraphs", config.triton.cudagraphs):
            warnings.warn(
                "lazyshard: a CUDA graph cannot gather sharded parameters, so torch.compile runs "
                "this model without graphs. The rest of its mode holds.",
                stacklevel=2,
            )
            self = copy.copy(self)
            self.config = self.config | {"triton.cudagraphs": False}
        return compile_graph(self, graph, inputs, **kwargs)

    return compile_plainly
