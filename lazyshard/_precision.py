"""`MixedPrecision`, and the casts that stand in for the parameters while a forward runs."""

import dataclasses
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lazyshard import _native, _torch_internals
from lazyshard._whole_tensors import must_stay_whole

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
    mean = _torch_internals.own_buffers(module).get("running_mean")
    return must_stay_whole(module) or (mean is not None and (buffer_dtype or mean.dtype) != dtype)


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


@dataclasses.dataclass
class _Loan:
    parameter: torch.Tensor
    cast: torch.Tensor
    borrowers: int = 0


class Casts:
    """Puts casts in the places of one model's parameters. Several threads may share them."""

    def __init__(self, dtype: torch.dtype, ignored_ids: Callable[[], set[int]]) -> None:
        self.dtype = dtype
        self._ignored_ids = ignored_ids
        self._lock = threading.Lock()
        self._loans: dict[tuple[int, str], _Loan] = {}

    def slots(self, root: nn.Module) -> Iterator[Slot]:
        ignored = self._ignored_ids()
        for _, module in _torch_internals.walk(root):
            parameters = _torch_internals.own_parameters(module)
            if parameters and not _keeps_dtype(module, self.dtype, None):
                for name, parameter in parameters.items():
                    if parameter is not None and id(parameter) not in ignored:
                        yield parameters, name

    def needs_cast(self, parameter: torch.Tensor) -> bool:
        return (
            (torch.compiler.is_compiling() or not nn.parameter.is_lazy(parameter))
            and parameter.is_floating_point()
            and parameter.dtype != self.dtype
        )

    def _cast(self, parameters: list[torch.Tensor]) -> list[torch.Tensor]:
        """A tracer must see the casts. Otherwise they are lazy, and hidden from modes."""
        if not _torch_internals.is_tracing():
            parameters = _native.call("_cast_for_forward", parameters, self.dtype)
        with torch.enable_grad():  # The forward may turn it on again.
            return [p if p.dtype == self.dtype else p.to(self.dtype) for p in parameters]

    def lend(self, root: nn.Module) -> list[Slot]:
        """Returns what to give to `take_back`."""
        with self._lock:
            slots = [
                (owner, name)
                for owner, name in self.slots(root)
                if (id(owner), name) in self._loans or self.needs_cast(owner[name])
            ]
            fresh = {id(o[n]): o[n] for o, n in slots if (id(o), n) not in self._loans}
            casts = dict(zip(fresh, self._cast(list(fresh.values()))))
            for owner, name in slots:
                if (id(owner), name) not in self._loans:
                    self._loans[id(owner), name] = _Loan(owner[name], casts[id(owner[name])])
                    owner[name] = casts[id(owner[name])]
                self._loans[id(owner), name].borrowers += 1
            return slots

    def take_back(self, slots: list[Slot]) -> None:
        with self._lock:
            for owner, name in slots:
                loan = self._loans[id(owner), name]
                loan.borrowers -= 1
                if loan.borrowers == 0:
                    del self._loans[id(owner), name]
                    if owner.get(name) is loan.cast:  # Unless the forward has replaced it.
                        owner[name] = loan.parameter
