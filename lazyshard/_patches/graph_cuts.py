"""Compiles a model's graph a unit at a time, since a compiled graph needs all its inputs at once.

Each piece is also a node of its own to autograd, so its gradients leave as soon as they are there.
torch cuts graphs for DDP's buckets in the same way, and its code does the cutting.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from lazyshard import _native
from lazyshard._core import wrappers
from lazyshard._patches.patch import Function

_SMALLEST_PIECE = 1 << 20  # In bytes of parameters. A piece costs a call and a compilation.


def _starts_of_pieces(graph: fx.Graph, inputs: Sequence[Any]) -> set[fx.Node]:
    """The nodes at which the forward comes to another unit."""
    units = {}
    for node, value in zip(graph.find_nodes(op="placeholder"), inputs):
        if wrappers.holds_shards(value):
            stored = wrappers.inner([value])
            units[node] = _native.units_of(stored)[0], sum(t.nbytes for t in stored)
    starts, current, size = set(), None, _SMALLEST_PIECE
    for node in graph.nodes:
        for names, nbytes in (units[arg] for arg in node.all_input_nodes if arg in units):
            if names != current and size >= _SMALLEST_PIECE:
                starts.add(node)
                size = 0
            current, size = names, size + nbytes
    return starts


def at_units(compile_graph: Function) -> Function:
    @functools.wraps(compile_graph)
    def compile_in_pieces(self: Any, model_: Any, inputs_: Any, **kwargs: Any) -> Any:
        from torch._dynamo.backends.distributed import DDPOptimizer

        compile_piece = functools.partial(compile_graph, self, **kwargs)
        is_dynamos = hasattr(model_, "_param_name_to_source")
        may_cut = is_dynamos and torch._dynamo.config.optimize_ddp not in (False, "no_optimization")
        starts = _starts_of_pieces(model_.graph, inputs_) if may_cut else set()
        if len(starts) < 3:  # The window holds two units.
            return compile_piece(model_, inputs_)

        class Cutter(DDPOptimizer):
            def add_param_args(self, bucket: Any, node: fx.Node) -> None:
                bucket.size += node in starts

        return Cutter(1, compile_piece, first_bucket_cap=1).compile_fn(model_, inputs_)

    return compile_in_pieces
