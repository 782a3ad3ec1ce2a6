"""What `device=` and `mixed_precision=` add to a model's forward.

It wraps `forward` rather than hooking it, since only a `finally` puts the parameters back after
Ctrl-C. Each submodule is wrapped too: custom methods and checkpointing call them directly.
"""

import inspect
import threading
import types
import weakref
from typing import Any

import torch
from torch import nn

from lazyshard import _compat, _native
from lazyshard._core import inputs, nested, wrappers
from lazyshard._module.precision import Casts
from lazyshard._module.whole_tensors import Blanks, Named, must_stay_whole


class _Thread(threading.local):
    inside = False  # A forward of the model is running.


class Policy:
    def __init__(
        self,
        device: torch.device | None = None,
        casts: Casts | None = None,
        blanks: Named | None = None,
    ) -> None:
        self.device, self.casts, self.blanks = device, casts, Blanks(blanks)
        self.thread = _Thread()
        self.has_run = False


class _Forward:
    """Stands in for one module's `forward`. Copies and pickles of the module get the plain one."""

    __name__ = "forward"

    def __init__(self, module: nn.Module, policy: Policy, is_root: bool) -> None:
        self._module = weakref.ref(module)  # A cycle would keep a dropped model's shards.
        self.earlier = vars(module).get("forward")
        self._policy, self._is_root = policy, is_root
        self._narrows_result = policy.casts is not None and must_stay_whole(module)
        self._was_outermost = True

    @property
    def __self__(self) -> nn.Module:
        module = self._module()
        if module is None:
            raise ReferenceError("lazyshard: keep the model itself, not only its forward.")
        return module

    @property
    def __wrapped__(self) -> Any:
        return self.earlier or types.MethodType(type(self.__self__).forward, self.__self__)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __code__(self) -> Any:
        return self.__wrapped__.__code__

    def __reduce__(self) -> tuple[Any, ...]:
        if self.earlier is not None:
            return next, (iter([self.earlier]),)
        return getattr, (self.__self__, "forward")  # Before the copy has any attributes.

    def _narrow(self, value: Any) -> Any:
        assert self._policy.casts is not None
        dtype = self._policy.casts.dtype
        return nested.map_each_once(value, lambda t: t.to(dtype) if t.is_floating_point() else t)

    def _run(self, args: Any, kwargs: Any) -> Any:
        module = self.__self__
        if self.earlier is not None:
            result = self.earlier(*args, **kwargs)
        else:
            result = type(module).forward(module, *args, **kwargs)
        return self._narrow(result) if self._narrows_result else result

    def _run_traced(self, casts: Casts, args: Any, kwargs: Any) -> Any:
        """Under torch.compile the casts are part of the graph, and nothing is shared."""
        slots = [
            (o, name, o[name])
            for o, name in casts.slots(self.__self__)
            if casts.needs_cast(o[name])
        ]
        try:
            self._policy.thread.inside = True
            for owner, name, parameter in slots:
                owner[name] = parameter.to(casts.dtype)
            return self._run(args, kwargs)
        finally:
            self._policy.thread.inside = False
            for owner, name, parameter in slots:
                owner[name] = parameter

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        policy, compiling = self._policy, torch.compiler.is_compiling()
        if policy.thread.inside:
            if not compiling and not _compat.is_inside_backward():
                self._was_outermost = False
            return self._run(args, kwargs)
        if policy.blanks.pending:
            policy.blanks.check_among([*self.__self__.parameters(), *self.__self__.buffers()])
        if self._is_root and policy.device is not None:
            args, kwargs = inputs.to_device((args, kwargs), policy.device)
            if not compiling and not policy.has_run:  # It ends a meta model's initialization.
                _native.note_forward(wrappers.inner(self.__self__.parameters()))
                policy.has_run = True
        if policy.casts is None:
            return self._run(args, kwargs)
        # A checkpoint's second run must get its inputs as the first did.
        if not compiling and not _compat.is_inside_backward():
            self._was_outermost = True
        if self._was_outermost:
            args, kwargs = self._narrow((args, kwargs))
        if compiling:
            return self._run_traced(policy.casts, args, kwargs)
        try:
            policy.thread.inside = True
            with policy.casts.lent(self.__self__):
                return self._run(args, kwargs)
        finally:
            policy.thread.inside = False


def adapt(root: nn.Module, policy: Policy) -> None:
    """Wraps the modules that need it and are not wrapped yet."""
    modules = [root] if policy.device is not None else []
    if policy.casts is not None:
        modules = [m for m in root.modules() if m is root or next(m.parameters(), None) is not None]
    owners = {name.rpartition(".")[0] for name in policy.blanks.pending}
    if owners:
        modules += [module for name, module in root.named_modules() if name in owners]
    for module in modules:
        if not isinstance(vars(module).get("forward"), _Forward):
            vars(module)["forward"] = _Forward(module, policy, module is root)


def restore(root: nn.Module) -> None:
    for _, module in _compat.walk(root):
        forward = vars(module).get("forward")
        if isinstance(forward, _Forward):
            del vars(module)["forward"]
            if forward.earlier is not None:
                vars(module)["forward"] = forward.earlier
