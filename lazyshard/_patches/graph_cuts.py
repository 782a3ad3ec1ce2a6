"""Compiles a model's graph a unit at a time, since a compiled graph needs all its inputs at once.

Each piece is also a node of its own to autograd, so its gradients leave as soon as they are there.
The pieces are compiled by the code with which torch does that for DDP's buckets.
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
# Modes that `split_module` enters anew in each piece.
_CARRIED_OVER = {"_set_grad_enabled", "_enter_autocast", "_exit_autocast"}


def _name_of(node: fx.Node) -> str:
    return str(getattr(node.target, "__name__", node.target))


def _may_set_a_mode(node: fx.Node) -> bool:
    """As the ends of `inference_mode` and `vmap` do, whose pieces could not be traced apart."""
    if node.op != "call_function" or _name_of(node) in _CARRIED_OVER | {"setitem"}:
        return False
    results = torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, tuple, list
    return "nesting" in _name_of(node) or not isinstance(node.meta.get("example_value"), results)


def _may_cross(node: fx.Node) -> bool:
    """A piece has to find each symbol of its shapes among those of its inputs."""
    value = node.meta.get("example_value")
    if not isinstance(value, torch.Tensor | torch.SymInt):
        return _name_of(node) in _CARRIED_OVER
    sizes = value.shape if isinstance(value, torch.Tensor) else [value]
    return all(size.node.expr.is_Atom for size in sizes if isinstance(size, torch.SymInt))


def _pieces_of(graph: fx.Graph, inputs: Sequence[Any]) -> dict[fx.Node, int]:
    """Each node's. A new one starts at another unit, as soon as that is safe."""
    units = {}
    for node, value in zip(graph.find_nodes(op="placeholder"), inputs):
        if wrappers.holds_shards(value):
            stored = wrappers.inner([value])
            units[node] = _native.units_of(stored)[0], sum(t.nbytes for t in stored)
    if not units or any(node.meta.get("unbacked_bindings") for node in graph.nodes):
        return {}
    places = {node: place for place, node in enumerate(graph.nodes)}
    last_uses = {node: max(map(places.__getitem__, node.users), default=0) for node in places}
    modes = [place for node, place in places.items() if _may_set_a_mode(node)]
    pieces: dict[fx.Node, int] = {}
    alive: list[fx.Node] = []  # What would cross a cut here.
    piece, size, current, is_due = 0, 0, None, False
    for node, place in places.items():
        for names, nbytes in (units[arg] for arg in node.all_input_nodes if arg in units):
            is_due = is_due or (names != current and size >= _SMALLEST_PIECE)
            current, size = names, size + nbytes
        alive = [value for value in alive if last_uses[value] >= place]
        is_in_mode = bool(modes) and modes[0] < place <= modes[-1]
        gives = any(pieces[v] == piece and _name_of(v) not in _CARRIED_OVER for v in alive)
        if is_due and node.users and gives and not is_in_mode and all(map(_may_cross, alive)):
            piece, is_due = piece + 1, False
            size = sum(units[arg][1] for arg in node.all_input_nodes if arg in units)
        pieces[node] = piece
        if node.op not in ("placeholder", "get_attr"):
            alive.append(node)
    return pieces


def _compile_pieces(
    whole: Any, inputs: Any, pieces: dict[fx.Node, int], compile_piece: Function
) -> Any:
    from torch._dynamo.backends import distributed
    from torch.fx.passes.split_module import split_module

    # Otherwise pieces that share no value, but a buffer or the grad mode, could change places.
    split = split_module(whole, None, pieces.__getitem__, keep_original_order=True)  # type: ignore[arg-type]
    distributed.propagate_dynamo_source(whole, split)
    distributed.propagate_metadata(whole, split)
    fake_mode: Any = torch._guards.detect_fake_mode(inputs)
    with torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing():
        distributed.SubmodCompiler(split, compile_piece, fake_mode).run(*inputs)
    split.recompile()
    return split


def at_units(compile_graph: Function) -> Function:
    @functools.wraps(compile_graph)
    def compile_in_pieces(self: Any, model_: Any, inputs_: Any, **kwargs: Any) -> Any:
        compile_piece = functools.partial(compile_graph, self, **kwargs)
        is_dynamos = hasattr(model_, "_param_name_to_source")
        may_cut = is_dynamos and torch._dynamo.config.optimize_ddp not in (False, "no_optimization")
        pieces = _pieces_of(model_.graph, inputs_) if may_cut else {}
        if max(pieces.values(), default=0) < 2:  # The window holds two units.
            return compile_piece(model_, inputs_)
        return _compile_pieces(model_, inputs_, pieces, compile_piece)

    return compile_in_pieces
