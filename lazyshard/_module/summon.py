"""`summon_full_params`."""

import contextlib
from collections.abc import Iterator

from torch import nn

from lazyshard import _native
from lazyshard._core import wrappers
from lazyshard._core.tensor import ShardedTensor, is_sharded, mark_plain, mark_sharded
from lazyshard._module import options


@contextlib.contextmanager
def summon_full_params(
    module: nn.Module,
    *,
    recurse: bool = True,
    writeback: bool = True,
    rank0_only: bool = False,
    offload_to_cpu: bool = False,
    with_grads: bool = False,
) -> Iterator[None]:
    """Makes the parameters whole, plain tensors for a while. Raw pointers work inside.

    Args:
        module: A sharded model, or any part of one.
        recurse: Whether the parameters of submodules count.
        writeback: Whether edits are kept. They are writes, so every rank must make the same.
            If the body raises, they are discarded.
        rank0_only: Only the group's first rank gets whole tensors, and its edits go to all. With
            `writeback`, every rank must enter; otherwise any rank may alone.
        offload_to_cpu: Whether the whole tensors are on the host.
        with_grads: Whether the gradients are whole too.
    """
    options.check_module("summon_full_params", module)
    named = {
        name: parameter
        for name, parameter in module.named_parameters(recurse=recurse)
        if not nn.parameter.is_lazy(parameter)
    }
    marked = [parameter for parameter in named.values() if isinstance(parameter, ShardedTensor)]
    with_own = {name: p for name, p in named.items() if with_grads and wrappers.is_wrapper(p)}
    grads = {f"{name}.grad": p.grad for name, p in with_own.items() if p.grad is not None}
    stored = wrappers.named_inner(named | grads)
    flags = map(bool, (writeback, rank0_only, offload_to_cpu, with_grads))
    handle = _native.hold_summon([*stored.values()], [*stored], *flags)
    completed = False
    try:
        _native.enter_guard(handle)
        for parameter in marked:
            if not is_sharded(parameter):
                mark_plain(parameter)
        yield
        completed = True
    finally:
        try:
            _native.leave_summon(handle, completed)
        finally:
            for parameter in marked:
                mark_sharded(parameter)
