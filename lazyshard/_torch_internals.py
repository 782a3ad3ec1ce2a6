"""Every use of a private torch name. A new torch release should need changes here alone."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.optim.optimizer as _optimizer
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from lazyshard._imports import when_imported
from lazyshard._parameter_groups import parameters_of

F = TypeVar("F", bound=Callable[..., Any])

no_function_modes = torch._C.DisableTorchFunction
no_dispatch_modes = torch._C._DisableTorchDispatch
no_torch_function = torch._C._disabled_torch_function_impl
PARAMETER_MARK = "_is_param"  # Makes a tensor subclass pass for an nn.Parameter.
SLOW_IMPORTS = "torch._dynamo", "torch.distributed.fsdp"  # Every optimizer makes the first.


class Unobserved:
    """A context in which ops reach no mode and no subclass."""

    def __enter__(self) -> None:
        self._functions = no_function_modes()
        self._functions.__enter__()
        self._dispatch = no_dispatch_modes()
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


def flattened(mesh: DeviceMesh) -> DeviceMesh:
    """Collective. A 1-D mesh of the same ranks."""
    return mesh._flatten(None if mesh.mesh_dim_names else "lazyshard")


def is_remote_device(value: object) -> bool:
    return isinstance(value, torch.distributed._remote_device)


def rank_of_worker(name: str) -> int | None:
    from torch.distributed import rpc

    if not (rpc.is_available() and rpc._is_current_rpc_agent_set()):
        return None
    workers = rpc._get_current_rpc_agent().get_worker_infos()
    return next((worker.id for worker in workers if worker.name == name), None)


def is_tracing() -> bool:
    """Whether ops are being recorded or faked, not only run."""
    if torch.compiler.is_compiling():
        return True
    keys = torch._C._TorchDispatchModeKey
    modes = (torch._C._get_dispatch_mode(key) for key in (keys.PROXY, keys.FAKE))
    return any(mode is not None for mode in modes) or torch._C._are_functorch_transforms_active()


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: torch.Tensor, version: int) -> None:
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (version,))


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def has_own_storage(tensor: torch.Tensor) -> bool:
    """False for a sparse or nested tensor, and for a subclass that has its own dispatch."""
    dispatches = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return tensor.layout == torch.strided and not (tensor.is_nested or dispatches)


def count_holders(tensor: torch.Tensor) -> int:
    """How many tensors show its storage."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1


def view_id(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tensors that show the same memory in the same way."""
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def walk(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, with a dot after each name. That is too slow for every step."""
    visited = set()
    todo = [("", root)]
    while todo:
        prefix, module = todo.pop()
        if id(module) not in visited:
            visited.add(id(module))
            yield prefix, module
            for name, child in reversed(module._modules.items()):
                if child is not None:
                    todo.append((f"{prefix}{name}.", child))


def replace_parameters(module: nn.Module, parameters: dict[str, Any]) -> None:
    vars(module)["_parameters"] = parameters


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

    torch wraps each class's `step` in a function that runs the hooks, when the first instance is
    made. Where it has already, schedulers may hold that function, so the body is swapped inside it.
    """
    add_hooks = torch.optim.Optimizer.profile_hook_step
    runner_code = add_hooks(lambda: None).__code__
    torch.optim.Optimizer.profile_hook_step = staticmethod(lambda body: add_hooks(wrap(body)))  # type: ignore[method-assign,assignment]

    runners, todo = set(), [torch.optim.Optimizer]
    while todo:
        step = vars(cls := todo.pop()).get("step")
        todo += cls.__subclasses__()
        while step is not None:
            if getattr(step, "__code__", None) is runner_code:
                runners.add(step)
            step = getattr(step, "__wrapped__", None)
    for runner in runners:
        cell = runner.__closure__[runner_code.co_freevars.index("func")]
        cell.cell_contents = wrap(cell.cell_contents)


def uncompiled(function: F, recursive: bool = True) -> F:
    """`torch.compiler.disable`, which would import the compiler at once."""
    return torch._disable_dynamo(function, recursive)  # type: ignore[return-value]


def never_compile_alone(function: Callable[..., Any]) -> None:
    """The compiler may still trace into it from a caller, and compile what it calls."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


compiler_is_watching = torch._C._dynamo.eval_frame.get_eval_frame_callback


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


def before_dcp_saves(convert: Callable[[dict[str, Any], list[int], bool], dict[str, Any]]) -> None:
    """Passes what DCP saves through `convert(state, the ranks taking part, is async)`."""

    def adapt(module: Any) -> None:
        collect = module._stateful_to_state_dict

        def collect_then_convert(state: Any) -> Any:
            caller = sys._getframe(1)  # `save` or `async_save`, which programs import by name.
            group = caller.f_locals.get("process_group")
            ranks = [dist.get_rank() if dist.is_initialized() else 0]
            if dist.is_initialized() and not caller.f_locals.get("no_dist"):
                ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
            return convert(collect(state), ranks, caller.f_code.co_name == "async_save")

        module._stateful_to_state_dict = collect_then_convert

    when_imported("torch.distributed.checkpoint.state_dict_saver", adapt)


def around_dcp_loads(around: Callable[[Callable[..., None], dict[str, Any], Any], None]) -> None:
    """Sends each load through `around(load into a state, the state, the storage reader)`."""

    def adapt(module: Any) -> None:
        load = module._load_state_dict

        def load_in_scope(state_dict: Any, storage_reader: Any, *args: Any, **kwargs: Any) -> None:
            run = lambda state: load(state, storage_reader, *args, **kwargs)
            around(run, state_dict, storage_reader)

        module._load_state_dict = load_in_scope

    when_imported("torch.distributed.checkpoint.state_dict_loader", adapt)


def around_dummy_steps(scope: Callable[[list[torch.Tensor]], AbstractContextManager[None]]) -> None:
    """`get_state_dict` makes a fresh optimizer's state by stepping it with zero gradients."""

    def adapt(module: Any) -> None:
        initialize = module._init_optim_state

        def initialize_in_scope(optimizer: torch.optim.Optimizer) -> None:
            parameters = parameters_of(optimizer)
            steps = not optimizer.state and all(p.grad is None for p in parameters)
            with scope(parameters if steps else []):
                initialize(optimizer)

        module._init_optim_state = initialize_in_scope

    when_imported("torch.distributed.checkpoint.state_dict", adapt)


def stored_extents(metadata: Any) -> Iterator[tuple[str, str, int]]:
    """For each item of a DCP checkpoint: its key, its file, and where in the file it ends."""
    for index, place in metadata.storage_data.items():
        yield index.fqn, place.relative_path, place.offset + place.length


def stored_place(metadata: Any, index: Any) -> tuple[str, int, int]:
    """The file, offset and length of one item."""
    place = metadata.storage_data[index]
    return place.relative_path, place.offset, place.length


def rename_stored_files(metadata: Any, rename: Callable[[str], str]) -> None:
    for place in metadata.storage_data.values():
        place.relative_path = rename(place.relative_path)


def keys_to_ignore_on_load(model: nn.Module) -> Iterable[str]:
    """Of a Hugging Face model, as patterns."""
    return getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()


def before_data_parallel(check: Callable[[str, Iterable[tuple[str, torch.Tensor]]], None]) -> None:
    """Calls `check(its name, the parameters that it would manage)` when DDP or FSDP starts."""

    def guard(cls: Any, name: str, managed: Callable[..., Any]) -> None:
        initialize = cls.__init__

        @functools.wraps(initialize)
        def check_then_initialize(self: Any, *args: Any, **kwargs: Any) -> None:
            check(name, managed(*args, **kwargs))
            initialize(self, *args, **kwargs)

        cls.__init__ = check_then_initialize

    def of_wrapper(module: nn.Module, *_: Any, **__: Any) -> Any:
        ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        return ((name, p) for name, p in module.named_parameters() if name not in ignored)

    def of_group(params: Any, modules: Any, *_: Any, **__: Any) -> Any:
        managed = set(map(id, params))
        return ((name, p) for m in modules for name, p in m.named_parameters() if id(p) in managed)

    guard(nn.parallel.DistributedDataParallel, "DistributedDataParallel", of_wrapper)
    when_imported(
        "torch.distributed.fsdp.fully_sharded_data_parallel",
        lambda module: guard(
            module.FullyShardedDataParallel, "FullyShardedDataParallel", of_wrapper
        ),
    )
    when_imported(
        "torch.distributed.fsdp._fully_shard._fsdp_param_group",
        lambda module: guard(module.FSDPParamGroup, "fully_shard", of_group),
    )


def before_split_backwards(check: Callable[[str, list[nn.Module]], None]) -> None:
    """Calls `check(its name, its stages)` when a pipeline schedule is about to compute weights'
    gradients apart from the inputs'.
    """

    def adapt(module: Any) -> None:
        step = module.PipelineScheduleMulti.step

        @functools.wraps(step)
        def check_then_step(self: Any, *args: Any, **kwargs: Any) -> Any:
            orders = getattr(self, "pipeline_order_with_comms", None) or self.pipeline_order
            kinds = {a.computation_type for order in orders.values() for a in order if a}
            if self._has_backward and module.BACKWARD_WEIGHT in kinds:
                check(type(self).__name__, [stage.submod for stage in self._stages])
            return step(self, *args, **kwargs)

        module.PipelineScheduleMulti.step = check_then_step

    when_imported("torch.distributed.pipelining.schedules", adapt)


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
