"""`MixedPrecision`, and the casts that stand in for the parameters while a forward runs."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lazyshard import _compat, _native
from lazyshard._core import signals, wrappers
from lazyshard._module import wrapped
from lazyshard._module.quantized import is_packed
from lazyshard._module.whole_tensors import must_stay_whole

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Slot = tuple[dict[str, Any], str]  # A module's own parameters, and a name among them.


@dataclasses.dataclass(frozen=True)
class MixedPrecision:
    """Parameters keep their own dtype for the optimizer, `state_dict` and all code outside forward.

    Attributes:
        param_dtype: What parameters are gathered in and forward sees. Its inputs are cast too.
        reduce_dtype: What gradients travel in. By default, `param_dtype`.
        buffer_dtype: What floating-point buffers are converted to.
    """

    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype | None = None
    buffer_dtype: torch.dtype | None = None

    def __post_init__(self) -> None:
        for name, dtype in vars(self).items():
            if dtype is not None and dtype not in _FLOATS:
                raise TypeError(
                    f"lazyshard: {name} must be torch.float16, bfloat16, float32, float64 or None, "
                    f"not {dtype!r}."
                )


def _keeps_dtype(module: nn.Module, dtype: torch.dtype, buffer_dtype: torch.dtype | None) -> bool:
    """A batch norm's kernel wants its weights in the dtype of its statistics."""
    mean = _compat.own_buffers(module).get("running_mean")
    differs = mean is not None and (buffer_dtype or mean.dtype) != dtype
    return differs or must_stay_whole(module) or is_packed(module)


def uncast_ids(root: nn.Module, precision: MixedPrecision) -> set[int]:
    """The parameters that forward will see as they are."""
    if precision.param_dtype is None:
        return set()
    return {
        id(parameter)
        for module in root.modules()
        if _keeps_dtype(module, precision.param_dtype, precision.buffer_dtype)
        for parameter in module.parameters(recurse=False)
    }


class _Thread(threading.local):
    loans = 0  # How many of this thread's forwards and backwards are running.
    in_handler = False


class _Lent(dict[str, Any]):
    """Stands in for a module's own parameters. Only the threads that run it get the casts."""

    def __init__(
        self, own: dict[str, Any], casts: dict[str, torch.Tensor], is_borrower: Callable[[], bool]
    ) -> None:
        super().__init__(own | casts)
        self.own, self.borrowers = own, 0
        self._parameters = {id(cast): (cast, own[name]) for name, cast in casts.items()}
        self._is_borrower = is_borrower

    def _uncast(self, value: Any) -> Any:
        return self._parameters.get(id(value), (None, value))[1]

    def uncast(self) -> dict[str, Any]:
        return {name: self._uncast(value) for name, value in super().items()}

    def __getitem__(self, name: str) -> Any:
        value = super().__getitem__(name)
        return (
            value if torch.compiler.is_compiling() or self._is_borrower() else self._uncast(value)
        )

    def get(self, name: str, default: Any = None) -> Any:  # type: ignore[override]
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        """A hook of backward that walks the parameters is after gradients, which casts lack."""
        sees_casts = torch.compiler.is_compiling() or (
            self._is_borrower() and (torch.is_grad_enabled() or not _compat.is_inside_backward())
        )
        return super().items() if sees_casts else self.uncast().items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class Casts:
    """Puts casts in the places of one model's parameters. Several threads may share them."""

    def __init__(self, dtype: torch.dtype, ignored_ids: Callable[[], set[int]]) -> None:
        self.dtype = dtype
        self._ignored_ids = ignored_ids
        self._lock = threading.RLock()
        self._thread = _Thread()
        self._backwards = 0

    def slots(self, root: nn.Module) -> Iterator[Slot]:
        ignored = self._ignored_ids()
        for _, module in _compat.walk(root):
            parameters = _compat.own_parameters(module)
            if parameters and not _keeps_dtype(module, self.dtype, None):
                for name, parameter in parameters.items():
                    if parameter is not None and id(parameter) not in ignored:
                        yield parameters, name

    def needs_cast(self, parameter: torch.Tensor) -> bool:
        return (
            (torch.compiler.is_compiling() or not nn.parameter.is_lazy(parameter))
            and parameter.is_floating_point()
            and parameter.dtype != self.dtype
            and not wrappers.is_quantized(parameter)
        )

    def _cast(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """A tracer must see the casts. Otherwise they are lazy, and hidden from modes."""
        if not _compat.is_tracing():
            parameters = [
                wrapped.cast_for_forward(p, self.dtype) if wrappers.is_wrapper(p) else p
                for p in _native.cast_for_forward(parameters, self.dtype)
            ]
        with torch.enable_grad():  # The forward may turn it on again.
            return [p if p.dtype == self.dtype else p.to(self.dtype) for p in parameters]

    def _is_borrower(self) -> bool:
        """An accelerator's backward runs on threads of autograd's own."""
        thread = self._thread
        return not thread.in_handler and (
            thread.loans > 0 or (self._backwards > 0 and _compat.is_inside_backward())
        )

    def _handle_aside(self, handler: signals.Handler, number: int, frame: Any) -> None:
        earlier, self._thread.in_handler = self._thread.in_handler, True
        try:
            handler(number, frame)
        finally:
            self._thread.in_handler = earlier

    def _lend(self, root: nn.Module, lent: list[nn.Module]) -> None:
        ignored = self._ignored_ids()
        wanted: list[tuple[nn.Module, dict[str, torch.Tensor]]] = []
        for _, module in _compat.walk(root):
            own = _compat.own_parameters(module)
            if isinstance(own, _Lent):
                own.borrowers += 1
                lent.append(module)
            elif own and not _keeps_dtype(module, self.dtype, None):
                usable = ((n, p) for n, p in own.items() if p is not None and id(p) not in ignored)
                wanted.append((module, {name: p for name, p in usable if self.needs_cast(p)}))
        fresh = {id(p): p for _, named in wanted for p in named.values()}
        casts = dict(zip(fresh, self._cast(list(fresh.values()))))
        for module, named in wanted:
            if named:
                own = _compat.own_parameters(module)
                stand_in = _Lent(
                    own, {n: casts[id(p)] for n, p in named.items()}, self._is_borrower
                )
                stand_in.borrowers = 1
                _compat.replace_parameters(module, stand_in)
                lent.append(module)

    def _take_back(self, lent: list[nn.Module]) -> None:
        for module in lent:
            stand_in = _compat.own_parameters(module)
            if isinstance(stand_in, _Lent):
                stand_in.borrowers -= 1
                if stand_in.borrowers == 0:
                    own, now = stand_in.own, stand_in.uncast()  # The forward may have changed it.
                    for name in own.keys() - now.keys():
                        del own[name]
                    own.update(now)
                    _compat.replace_parameters(module, own)

    @contextlib.contextmanager
    def lent(self, root: nn.Module, to_backward: bool = False) -> Iterator[None]:
        """Inside, this thread sees casts. Other threads and signal handlers see the parameters."""
        lent: list[nn.Module] = []
        self._thread.loans += 1
        self._backwards += to_backward
        try:
            with signals.wrapping_handlers(self._handle_aside):
                with self._lock:
                    self._lend(root, lent)
                yield
        finally:
            self._thread.loans -= 1
            self._backwards -= to_backward
            with self._lock:
                self._take_back(lent)
