"""`lazyshard.hf.from_pretrained`.

Transformers builds the model on the meta device and then assigns its parameters one by one. In
between it is sharded, and each assignment becomes a copy into the shards.
"""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import PreTrainedModel, core_model_loading

from lazyshard import _compat, _native
from lazyshard._api.model import shard
from lazyshard._core.scopes import scope_over
from lazyshard._core.tensor import is_sharded
from lazyshard._module import registry
from lazyshard._module.whole_tensors import WholeTensors
from lazyshard._trainers.sharding import checked_options
from lazyshard.hf._parallel import load_in_parallel
from lazyshard.hf._reading import reading_sparingly


def _is_loaded(parameter: nn.Parameter) -> bool:
    return bool(getattr(parameter, "_is_hf_initialized", False))


class _Load:
    def __init__(self, options: dict[str, Any], device: Any, is_mapped: bool) -> None:
        self._options, self._device = options, device
        self._is_mapped = is_mapped
        self._model: nn.Module | None = None
        self._modules: set[int] = set()
        self._fresh: dict[int, tuple[nn.Parameter, nn.Parameter | None]] = {}  # Sharded and plain.

    def begin(self, model: nn.Module, dtypes: dict[str, torch.dtype]) -> None:
        if self._model is not None or getattr(model.config, "quantization_config", None):
            return  # That is an adapter's load, or one that replaces layers as it goes.
        if dtypes:
            patterns, by_group, _ = core_model_loading.build_glob_alternation(list(dtypes))
            for name, parameter in model.named_parameters():
                if found := patterns.search(name):
                    parameter.data = parameter.data.to(dtypes[by_group[str(found.lastgroup)]])
        tied = getattr(model, "all_tied_weights_keys", None) or ()
        later = [p for name, p in model.named_parameters() if name in tied]
        shard(model, device=self._device, ignore=[*later, *model.buffers()], **self._options)
        if not self._is_mapped:  # Transformers chooses kernels for where it would have put it.
            vars(model)["_kernels_device"] = torch.device("cpu")
        self._model, self._modules = model, set(map(id, model.modules()))

    def choose_fresh(self, model: nn.Module) -> None:
        """What the checkpoint lacks is initialized on the host, from the same random numbers as
        without sharding, as far as one more tensor's room allows.
        """
        room = max((p.nbytes for p in model.parameters()), default=0)
        for parameter in model.parameters():
            if is_sharded(parameter) and not _is_loaded(parameter) and parameter.nbytes <= room:
                room -= parameter.nbytes
                self._fresh[id(parameter)] = parameter, None

    @torch.no_grad()
    def assign(self, module: nn.Module, name: str, value: nn.Parameter) -> nn.Parameter | None:
        own = _compat.own_parameters(module).get(name) if id(module) in self._modules else None
        if own is None or not is_sharded(own) or type(value) is not nn.Parameter:
            return None
        if value.is_meta or (value.shape, value.dtype) != (own.shape, own.dtype):
            return None
        if not _is_loaded(value):  # These come in the order of a set, so nothing is collective.
            if id(own) not in self._fresh:
                return own
            self._fresh[id(own)] = own, value
            return None
        own.copy_(value).requires_grad_(value.requires_grad)
        vars(own).update(vars(value))
        storage = value.untyped_storage()
        if _compat.count_holders(value) <= 2 and storage.resizable():
            storage.resize_(0)  # The loader's variables would keep it through the next conversion.
        return own

    @torch.no_grad()
    def finish(self, model: nn.Module) -> None:
        sharding = registry.sharding_of(model)
        if self._model is not model or sharding is None:
            shard(model, device=self._device, **self._options)
            return
        if not self._is_mapped:
            vars(model).pop("_kernels_device", None)
        twins = {id(new): own.copy_(new) for own, new in self._fresh.values() if new is not None}
        for module in model.modules():
            parameters = _compat.own_parameters(module)
            parameters.update({n: twins[id(p)] for n, p in parameters.items() if id(p) in twins})
        sharded: list[torch.Tensor] = [p for p in model.parameters() if is_sharded(p)]
        for parameter in sharded:
            try:
                _native.check_initialized(parameter)
            except RuntimeError:  # Transformers has no rule for it, and leaves what is in memory.
                parameter.zero_()
        with scope_over(sharded):  # From here on it is a model like any other.
            _native.end_overwrite(sharded, [True] * len(sharded), True)
        sharding.ignored_tensors.clear()
        device, buffers = sharding.policy.device, dict(model.named_buffers())
        if sharding.is_outdated(model):
            sharding.apply(model, buffers, device)
        else:
            dtype = sharding.options.precision.buffer_dtype
            WholeTensors({}, buffers, device, dtype).settle(model)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        load_weights = PreTrainedModel._load_pretrained_model

        def shard_then_load(model: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(load_weights).bind(model, *args, **kwargs).arguments
            is_first = self._model is None
            self.begin(model, given["load_config"].dtype_plan)
            result = load_weights(model, *args, **kwargs)
            if is_first:
                self.choose_fresh(model)
            return result

        with (
            reading_sparingly(),
            mock.patch.object(
                PreTrainedModel, "_load_pretrained_model", staticmethod(shard_then_load)
            ),
            nn.modules.module.register_module_parameter_registration_hook(self.assign),  # type: ignore[arg-type]
        ):
            yield


def device_in(device_map: Any) -> Any:
    """The one device that a `device_map` names, or None."""
    places = set(device_map.values()) if isinstance(device_map, Mapping) else {device_map}
    is_policy = not places.isdisjoint({"auto", "balanced", "balanced_low_0", "sequential", "disk"})
    return None if is_policy or len(places) != 1 else places.pop()


def load_sharded(load: Callable[..., Any], options: dict[str, Any], kwargs: dict[str, Any]) -> Any:
    """Collective. `load(**kwargs)` is a call of Transformers' `from_pretrained`."""
    if kwargs.get("distributed_config") is not None:
        return load_in_parallel(functools.partial(load, **kwargs), options)
    device = options.pop("device", None)
    if (device_map := kwargs.pop("device_map", None)) is not None:
        if device_in(device_map) is None:
            raise ValueError(
                f"lazyshard: device_map={device_map!r} would spread one copy of the model over "
                "devices, and sharding does that already. Name this rank's device, or leave it out."
            )
        device = device_in(device_map) if device is None else device
    # Until the program moves the model, "peer" would refuse it.
    waits_on_host = device is None and torch.accelerator.is_available()
    first = options | {"transport": "c10d"} if waits_on_host else options
    loading = _Load(first, "cpu" if device is None else device, device_map is not None)
    with loading.watching():
        result = load(**kwargs)
    loading.finish(model := result[0] if isinstance(result, tuple) else result)
    if device is None and (sharding := registry.sharding_of(model)):
        sharding.policy.device = None  # The program may yet move it.
        sharding.options.native["transport"] = options.get("transport", "auto")
    return result


def from_pretrained(
    auto_class: Any,
    name_or_folder: str | os.PathLike[str],
    *,
    shard_options: Mapping[str, Any] | None = None,
    **from_pretrained_kwargs: Any,
) -> Any:
    """What `auto_class.from_pretrained` returns, sharded. No rank ever holds the whole model.

    Every rank must call it.

    Args:
        auto_class: Such as `AutoModelForCausalLM`, or a model's own class.
        name_or_folder: A name on the Hugging Face Hub, or a folder.
        shard_options: Keywords for `lazyshard.shard`. The `device` is by default the CPU.
        from_pretrained_kwargs: Those of Transformers, such as `dtype` or `num_labels`. With a
            `distributed_config`, lazyshard does the sharding that `fsdp_size` asks for.
    """
    options = checked_options(
        shard_options, fixed="ignore", why="there is no model to name parts of yet"
    )
    load = functools.partial(auto_class.from_pretrained, name_or_folder)
    return load_sharded(load, options, from_pretrained_kwargs)
