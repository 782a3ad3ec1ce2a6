"""The private torch names that the package reads. Those that it replaces are in `_patches`."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

F = TypeVar("F", bound=Callable[..., Any])

no_function_modes = torch._C.DisableTorchFunction
no_dispatch_modes = torch._C._DisableTorchDispatch
no_torch_function = torch._C._disabled_torch_function_impl
PARAMETER_MARK = "_is_param"  # Makes a tensor subclass pass for an nn.Parameter.
# What checkpointing, torch.compile and FSDP add to the names of parameters.
WRAPPER_ATTRIBUTES = {"_checkpoint_wrapped_module", "_orig_mod", "_fsdp_wrapped_module"}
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


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, Any]:
    """The device, dtype and memory format in the arguments of `Module.to`."""
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype, memory_format


def format_elements(tensor: torch.Tensor) -> str:
    """The part of `repr(tensor)` that lists its values."""
    return str(torch._tensor_str._tensor_str(tensor, len("tensor(")))


def group_name(group: torch.distributed.ProcessGroup) -> str:
    return str(group.group_name)


def flattened(mesh: DeviceMesh) -> DeviceMesh:
    """Collective. A 1-D mesh of the same ranks."""
    return mesh._flatten(None if mesh.mesh_dim_names else "lazyshard")


def without_modes() -> Any:
    """A context in which ops reach no dispatch mode, but a subclass still runs them."""
    return torch.utils._python_dispatch._disable_current_modes()


def reattach_hooks(tensor: torch.Tensor) -> None:
    """After `swap_tensors`, the Python object has hooks that autograd does not know of."""
    tensor._backward_hooks = tensor._backward_hooks


def is_dtensor(value: object) -> bool:
    """Its module is slow to import, and a program that has one has done so."""
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_of(dtensor: Any) -> torch.Tensor:
    """The very object, where `to_local` gives a view."""
    local: torch.Tensor = dtensor._local_tensor
    return local


def dtensor_like(dtensor: Any, local: torch.Tensor) -> torch.Tensor:
    """One that is placed as `dtensor` is, around the very object `local`. It runs no op."""
    spec = dtensor._spec
    if spec.tensor_meta.dtype != local.dtype:
        meta = spec.tensor_meta._replace(dtype=local.dtype)
        spec = spec.shallow_copy_with_tensor_meta(meta)
    like: torch.Tensor = type(dtensor)(local, spec, requires_grad=False)
    return like


def chunk_under(placement: Any, tensor: torch.Tensor, count: int, index: int) -> torch.Tensor:
    """What that rank of `count` gets of `tensor`. A strided placement gives it several runs."""
    chunk: torch.Tensor = placement._split_tensor(tensor, count, with_padding=False)[0][index]
    return chunk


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


def uncompiled(function: F, recursive: bool = True) -> F:
    """`torch.compiler.disable`, which would import the compiler at once."""
    return torch._disable_dynamo(function, recursive)  # type: ignore[return-value]


def never_compile_alone(function: Callable[..., Any]) -> None:
    """The compiler may still trace into it from a caller, and compile what it calls."""
    frames = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)


compiler_is_watching = torch._C._dynamo.eval_frame.get_eval_frame_callback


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
