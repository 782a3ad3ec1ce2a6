"""Compiles the pieces of a cut graph, by the code with which torch does that for DDP's buckets.

A model's blocks are alike, so most of its pieces need no compilation of their own.
"""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import fx

from lazyshard import _compat
from lazyshard._patches.patch import Function

SetsMode = Callable[[fx.Node], bool]

_thread = threading.local()


def donating_nothing(find_donated: Function) -> Function:
    """torch tells each backward which saved tensors it may overwrite by counting the pieces down.

    After a piece that has no backward it would be told another's, and overwrite a user's tensor.
    """

    @functools.wraps(find_donated)
    def none_for_a_piece(*args: Any, **kwargs: Any) -> Any:
        return [] if getattr(_thread, "is_compiling", False) else find_donated(*args, **kwargs)

    return none_for_a_piece


def _form_of(value: Any) -> str:
    if not isinstance(value, torch.Tensor):
        return f"{type(value)} {value}"
    layout = value.shape, value.stride(), value.storage_offset(), value.is_conj(), value.is_neg()
    kind = value.dtype, value.device, value.requires_grad, value.is_inference()
    return repr((layout, kind, isinstance(value, torch.nn.Parameter)))


def _signature_of(graph: fx.Graph, inputs: Sequence[Any]) -> Hashable | None:
    """Equal for pieces that compile to the same. None if more than this might tell them apart."""
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    if (
        not all(_compat.is_fake(t) and t.layout == torch.strided for t in tensors)
        or len(set(map(_compat.storage_id, tensors))) < len(tensors)
        or any(node.op in ("get_attr", "call_module") for node in graph.nodes)
    ):
        return None
    names = {node: f"%{place}" for place, node in enumerate(graph.nodes)}
    steps = tuple(
        (
            node.op,
            None if node.op == "placeholder" else node.target,
            repr(fx.map_arg((node.args, node.kwargs), names.__getitem__)),
            repr([node.meta.get(key) for key in ("custom", "tensor_dict")]),
        )
        for node in graph.nodes
    )
    return steps, tuple(map(_form_of, inputs)), torch.is_grad_enabled()


def _keeping_grad_mode(compile_piece: Function) -> Function:
    """A piece may end inside or just after a `no_grad`, and torch 2.11 can lose track of that."""

    def compile_with_mode(piece: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        changes = piece.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        modes = [bool(change.args[0]) for change in changes]
        compiled = compile_piece(piece, inputs)

        def run(*args: Any) -> Any:
            results = compiled(*args)
            torch.set_grad_enabled(modes[-1])
            return results

        return run if modes else compiled

    return compile_with_mode


def _once_for_each_kind(compile_piece: Function, sets_mode: SetsMode) -> Function:
    compiled: dict[Hashable, Any] = {}

    def compile_or_recall(piece: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        if any(map(sets_mode, piece.graph.nodes)):
            compiled.clear()
        elif (signature := _signature_of(piece.graph, inputs)) is not None:
            if signature not in compiled:
                compiled[signature] = compile_piece(piece, inputs)
            return compiled[signature]
        return compile_piece(piece, inputs)

    return compile_or_recall


def _strided_as(model: Any, value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_strided_as, model, value))
    if not isinstance(value, torch.Tensor) or str(value.stride()) == str(model.stride()):
        return value
    with value.fake_mode, torch.enable_grad():  # type: ignore[attr-defined]
        return value.new_empty_strided(model.shape, model.stride()).copy_(value)


def compile_all(
    whole: Any,
    inputs: Any,
    pieces: dict[fx.Node, int],
    compile_piece: Function,
    sets_mode: SetsMode,
) -> Any:
    from torch._dynamo.backends import distributed
    from torch.fx.passes.split_module import split_module

    results: dict[int, Any] = {}  # The first fake ones of each compiled function.

    class Compiler(distributed.SubmodCompiler):
        def run_node(self, n: fx.Node) -> Any:
            """Where nothing was compiled, it gives the strides of eager, not the compiler's."""
            fakes = super().run_node(n)
            if n.op != "call_module":
                return fakes
            first = results.setdefault(id(self.fetch_attr(str(n.target)).submod), fakes)
            return _strided_as(first, fakes)

    # Otherwise pieces that share no value, but a buffer or the grad mode, could change places.
    split = split_module(whole, None, pieces.__getitem__, keep_original_order=True)  # type: ignore[arg-type]
    distributed.propagate_dynamo_source(whole, split)
    distributed.propagate_metadata(whole, split)
    fake_mode: Any = torch._guards.detect_fake_mode(inputs)
    compile_piece = _once_for_each_kind(_keeping_grad_mode(compile_piece), sets_mode)
    _thread.is_compiling = True
    try:
        with torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing():
            Compiler(split, compile_piece, fake_mode).run(*inputs)
    finally:
        _thread.is_compiling = False
    split.recompile()
    return split
