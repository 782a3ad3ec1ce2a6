"""What takes the place of DDP's reducer and its logger. The engine does their work."""

from typing import Any, NoReturn

from lazyshard import _compat
from lazyshard._module.gates import Gate


def refuse(what: str, instead: str) -> NoReturn:
    raise NotImplementedError(f"lazyshard: {what} cannot work on sharded gradients. {instead}")


@_compat.uncompiled
def _nothing(*_: Any, **__: Any) -> None:
    return None


class Reducer:
    """It opens the module's gate where DDP's would expect a backward."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate

    @_compat.uncompiled
    def prepare_for_backward(self, _outputs: Any) -> None:
        self.gate.is_open = True

    def _remove_autograd_hooks(self) -> None:
        self.gate.is_open = False
        self.gate = Gate(self.gate.module)  # One that no backward looks at.

    # Buckets, their order and unused parameters are the engine's business.
    prepare_for_forward = _rebuild_buckets = _push_all_rebuilt_params = _nothing
    _set_static_graph = _delay_all_reduce = _set_forward_pass_work_handle = _nothing
    _check_reducer_finalized = _set_ddp_runtime_logging_sample_rate = _nothing

    def _install_post_backward_futures(self, futures: list[Any]) -> None:
        for future in futures:
            future.wait()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_: refuse(f"DDP's reducer.{name}", "Leave that call or setting out.")


class Logger:
    """DDP's gathers statistics on its buckets, and there are none."""

    set_runtime_stats_and_log = set_error_and_log = _nothing
    _set_static_graph = _set_uneven_input_join = _nothing
