"""Compiles a model's graph in pieces, since a compiled graph needs all its inputs at once.

Each piece is also a node of its own to autograd, so its gradients leave as soon as they are there.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from lazyshard import _native
from lazyshard._core import wrappers
from lazyshard._patches import graph_pieces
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


class _Weight(NamedTuple):
    unit: list[str]
    nbytes: int
    most_in_piece: float  # In bytes, with this one.


def _weight_of(value: torch.Tensor) -> _Weight:
    """A piece's gradients all exist at once, so one that is trained has up to half of its unit."""
    stored = wrappers.inner([value])
    names, _, sizes = _native.units_of(stored)
    is_trained = value.requires_grad and torch.is_grad_enabled()
    most = sum(sizes) / 2 if is_trained else math.inf
    return _Weight(names, sum(t.nbytes for t in stored), most)


def _pieces_of(graph: fx.Graph, inputs: Sequence[Any]) -> dict[fx.Node, int]:
    """Each node's. A new one starts at another unit or when it is full, as soon as that is safe."""
    placeholders = zip(graph.find_nodes(op="placeholder"), inputs)
    weights = {node: _weight_of(x) for node, x in placeholders if wrappers.holds_shards(x)}
    if not weights or any(node.meta.get("unbacked_bindings") for node in graph.nodes):
        return {}
    places = {node: place for place, node in enumerate(graph.nodes)}
    last_uses = {node: max(map(places.__getitem__, node.users), default=0) for node in places}
    modes = [place for node, place in places.items() if _may_set_a_mode(node)]
    pieces: dict[fx.Node, int] = {}
    alive: list[fx.Node] = []  # What would cross a cut here.
    piece, size, current, is_due = 0, 0, None, False
    for node, place in places.items():
        read = [weights[arg] for arg in node.all_input_nodes if arg in weights]
        for unit, nbytes, most in read:
            is_full = min(size, nbytes) >= _SMALLEST_PIECE and size + nbytes > most
            is_due = is_due or is_full or (unit != current and size >= _SMALLEST_PIECE)
            current, size = unit, size + nbytes
        alive = [value for value in alive if last_uses[value] >= place]
        is_in_mode = bool(modes) and modes[0] < place <= modes[-1]
        gives = any(pieces[v] == piece and _name_of(v) not in _CARRIED_OVER for v in alive)
        if is_due and node.users and gives and not is_in_mode and all(map(_may_cross, alive)):
            piece, is_due = piece + 1, False
            size = sum(weight.nbytes for weight in read)
        pieces[node] = piece
        if node.op not in ("placeholder", "get_attr"):
            alive.append(node)
    return pieces


def at_units(compile_graph: Function) -> Function:
    @functools.wraps(compile_graph)
    def compile_in_pieces(self: Any, model_: Any, inputs_: Any, **kwargs: Any) -> Any:
        compile_piece = functools.partial(compile_graph, self, **kwargs)
        is_dynamos = hasattr(model_, "_param_name_to_source")
        may_cut = is_dynamos and torch._dynamo.config.optimize_ddp not in (False, "no_optimization")
        pieces = _pieces_of(model_.graph, inputs_) if may_cut else {}
        if max(pieces.values(), default=0) < 2:  # The window holds two units.
            return compile_piece(model_, inputs_)
        return graph_pieces.compile_all(model_, inputs_, pieces, compile_piece, _may_set_a_mode)

    return compile_in_pieces
