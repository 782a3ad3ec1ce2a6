"""What lazyshard changes in torch, once, when something is first sharded."""

import functools
import multiprocessing.util
import os
import sys

from lazyshard import (
    _backward,
    _native,
    _optimizers,
    _pointer_users,
    _tensor_methods,
    _torch_internals,
)
from lazyshard._tensor import ShardedTensor, full_tensor, is_lazy


@functools.cache
def _hook_torch() -> None:
    _tensor_methods.install()
    _torch_internals.treat_as_plain(ShardedTensor)
    _torch_internals.let_fake_mode_accept(ShardedTensor)
    _torch_internals.wrap_backward(_backward.as_round)
    _torch_internals.wrap_step_bodies(_optimizers.in_scope)
    _torch_internals.wrap_inductor_graphs(_pointer_users.run_compiled_graph)
    _torch_internals.convert_before_staging(lambda t: full_tensor(t) if is_lazy(t) else t)
    _torch_internals.after_new_ops(lambda: _native.call("_register_kernels"))


def _leave() -> None:
    error = sys.exc_info()[1]
    clean = error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
    _native.call("_leave", not clean)


@functools.cache
def _hook_exit(_process: int) -> None:
    """The library shakes hands in exit(), which a forked multiprocessing child never calls."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _leave, exitpriority=-100)


def install() -> None:
    _hook_torch()
    _hook_exit(os.getpid())
