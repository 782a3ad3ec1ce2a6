"""What lazyshard changes in torch, once, when something is first sharded."""

import atexit
import functools
import multiprocessing.util
import os
import sys
import threading

from lazyshard import (
    _backward,
    _compiled_graphs,
    _data_ptr,
    _early_steps,
    _native,
    _optimizers,
    _pipelines,
    _pointer_users,
    _rivals,
    _signals,
    _tensor_methods,
    _torch_internals,
)
from lazyshard._checkpoint import protocol
from lazyshard._tensor import ShardedTensor, full_tensor, is_lazy


def _check_interrupt(signalled: bool) -> None:
    """Merely running it lets the main thread handle signals. But an accelerator's backward waits
    on another thread, while the main one cannot.
    """
    helps_main = (
        _backward.is_in_round() and threading.current_thread() is not threading.main_thread()
    )
    if signalled and helps_main and _signals.is_default_interrupt():
        raise KeyboardInterrupt
    _signals.run_overdue_handlers()


@functools.cache
def _hook_torch() -> None:
    _native.provide("_step_parameters", _early_steps.step)
    _native.provide("_check_interrupt", _check_interrupt)
    _native.call("_watch_for_interrupts", True)
    atexit.register(_native.call, "_watch_for_interrupts", False)
    protocol.install()
    _data_ptr.install()
    _pointer_users.install()
    _torch_internals.before_data_parallel(_rivals.check_not_sharded)
    _torch_internals.before_split_backwards(_pipelines.refuse_split_backward)
    _tensor_methods.install()
    _torch_internals.treat_as_plain(ShardedTensor)
    _torch_internals.let_fake_mode_accept(ShardedTensor)
    _torch_internals.wrap_backward(_backward.as_round)
    _torch_internals.wrap_step_bodies(_optimizers.in_scope)
    _torch_internals.wrap_inductor_graphs(_compiled_graphs.run_gathered)
    _torch_internals.convert_before_staging(lambda t: full_tensor(t) if is_lazy(t) else t)
    _torch_internals.after_new_ops(lambda: _native.call("_register_kernels"))


def _leave() -> None:
    error = sys.exc_info()[1]
    clean = error is None or (isinstance(error, SystemExit) and error.code in (None, 0))
    if not _native.call("_leave", not clean):  # It has printed the broken rule.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


@functools.cache
def _hook_exit(_process: int) -> None:
    """The library shakes hands in exit(), which a forked multiprocessing child never calls."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _leave, exitpriority=-100)


def install() -> None:
    _hook_torch()
    _hook_exit(os.getpid())
