"""Every use of a private torch name. A new torch release should need changes here alone."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.optim.optimizer as _optimizer
from torch import nn

from lazyshard._imports import when_imported

no_torch_function = torch._C._disabled_torch_function_impl
PARAMETER_MARK = "_is_param"  # Makes a tensor subclass pass for an nn.Parameter.


class Unobserved:
    """A context in which ops reach no mode and no subclass."""

    def __enter__(self) -> None:
        self._functions = torch._C.DisableTorchFunction()
        self._functions.__enter__()
        self._dispatch = torch._C._DisableTorchDispatch()
        self._dispatch.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._dispatch.__exit__(*exception)
        self._functions.__exit__(*exception)


def dispatch_key_bits(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


def is_inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def format_elements(tensor: torch.Tensor) -> str:
    """The part of `repr(tensor)` that lists its values."""
    return str(torch._tensor_str._tensor_str(tensor, len("tensor(")))


def group_name(group: torch.distributed.ProcessGroup) -> str:
    return str(group.group_name)


def own_members(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """A module's own parameters and children. `named_parameters` is too slow for every step."""
    return module._parameters, module._modules


def new_pins(tensors: list[torch.Tensor]) -> Any:
    with Unobserved():
        return torch.classes.lazyshard._Pins(tensors)


def treat_as_plain(tensor_type: type[torch.Tensor]) -> None:
    """Lets make_fx trace the type, and the optimizers and gradient clipping choose `foreach`."""
    from torch.fx.experimental import proxy_tensor
    from torch.utils import _foreach_utils

    proxy_tensor.HANDLED_TYPES = (*proxy_tensor.HANDLED_TYPES, tensor_type)  # type: ignore[assignment]
    _optimizer._foreach_supported_types.append(tensor_type)
    _foreach_utils._foreach_supported_types.append(tensor_type)


def let_fake_mode_accept(tensor_type: type[torch.Tensor]) -> None:
    """FakeTensorMode would otherwise leave the op to the type's own `__torch_dispatch__`."""
    fake_tensor = torch._subclasses.fake_tensor
    is_foreign = fake_tensor._check_for_subclass_arg
    fake_tensor._check_for_subclass_arg = lambda x: not isinstance(x, tensor_type) and is_foreign(x)


def wrap_backward(around: Callable[[Callable[[], Any], Any], Any]) -> None:
    """Sends every `backward()`, but not `autograd.grad`, through `around(run, roots)`."""
    engine = torch.autograd.graph._engine_run_backward

    @functools.wraps(engine)
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("accumulate_grad"):
            return engine(roots, *args, **kwargs)
        return around(lambda: engine(roots, *args, **kwargs), roots)

    torch.autograd.graph._engine_run_backward = run_backward  # type: ignore[assignment]
    torch.autograd._engine_run_backward = run_backward  # type: ignore[assignment]


def wrap_step_bodies(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replaces the body of every optimizer's `step`, inside its hooks, with `wrap(body)`.

    torch wraps each class's `step` in a function that runs the hooks, and schedulers keep their
    own references to that. So a hook swaps the body inside it, just before it is called.
    """
    seen: set[type] = set()

    def hook_runners(cls: type) -> Iterator[Any]:
        for base in cls.__mro__:
            step = vars(base).get("step")
            while step is not None:
                code = getattr(step, "__code__", None)
                if (
                    code
                    and code.co_filename == _optimizer.__file__
                    and "profile_name" in code.co_varnames
                ):
                    yield step
                step = getattr(step, "__wrapped__", None)

    def swap_body(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling() or type(optimizer) in seen:
            return
        seen.add(type(optimizer))
        for runner in hook_runners(type(optimizer)):
            if vars(runner).get("_lazyshard_runner") is not runner:
                runner._lazyshard_runner = runner
                cell = runner.__closure__[runner.__code__.co_freevars.index("func")]
                cell.cell_contents = wrap(cell.cell_contents)

    _optimizer.register_optimizer_step_pre_hook(swap_body)


def wrap_inductor_graphs(around: Callable[[Callable[..., Any], list[Any], set[int]], Any]) -> None:
    """Sends each call of an Inductor graph through `around(run, inputs, indices it mutates)`."""

    def adapt(module: Any) -> None:
        run = module.CompiledFxGraph.__call__

        def call(graph: Any, inputs: Any) -> Any:
            return around(functools.partial(run, graph), inputs, set(graph.mutated_input_idxs))

        module.CompiledFxGraph.__call__ = call

    when_imported("torch._inductor.output_code", adapt)


def convert_before_staging(convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Passes what `async_save` stages through `convert`. It copies storages by pointer, and for a
    tensor subclass that has none it would save uninitialized memory.
    """

    def adapt(module: Any) -> None:
        stage = module.StateDictStager._offload_tensor

        def convert_then_stage(self: Any, x: Any, memo: Any, *args: Any, **kwargs: Any) -> Any:
            plain = convert(x)
            memo.setdefault(id(memo), []).append(plain)  # The memo goes by id.
            return stage(self, plain, memo, *args, **kwargs)

        module.StateDictStager._offload_tensor = convert_then_stage

    when_imported("torch.distributed.checkpoint._state_dict_stager", adapt)


def after_new_ops(notify: Callable[[], None]) -> None:
    """Calls `notify` when Python registers a kernel, or first looks up an op from C++."""

    def then_notify(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            notify()
            return result

        return wrapper

    torch.library.Library.impl = then_notify(torch.library.Library.impl)  # type: ignore[method-assign]
    torch._ops._get_packet = then_notify(torch._ops._get_packet)
