"""A Lightning strategy that shards the model."""

import contextlib as _contextlib
import pathlib as _pathlib
import shutil as _shutil
import typing as _t
import uuid as _uuid

import torch as _torch

from lazyshard._module import host_copies
from lazyshard._trainers import sharding, state

try:
    import lightning.pytorch as _pl
    from lightning.fabric.utilities.device_dtype_mixin import _update_properties
except ModuleNotFoundError as _error:
    if (_error.name or "").partition(".")[0] != "lightning":
        raise
    raise ImportError(
        "lazyshard: lazyshard.lightning needs lightning. Run `pip install lazyshard[lightning]`."
    ) from _error

__all__ = ["Strategy"]

_Path = str | _pathlib.Path

_FOLDERS = "lazyshard_optimizers"  # A checkpoint's key for where its optimizers' shards are.


def _beside(checkpoint: _Path) -> _pathlib.Path:
    return _pathlib.Path(f"{checkpoint}.optimizers").expanduser()


def _is_local(path: _Path) -> bool:
    return "://" not in str(path)


def _write(checkpoint: dict[str, _t.Any], path: _pathlib.Path) -> None:
    """Lightning's own writer builds the whole file in memory."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f".{_uuid.uuid4().hex}.tmp")
    try:
        with open(unfinished, "xb") as file:
            _torch.save(checkpoint, file)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


class Strategy(_pl.strategies.DDPStrategy):
    """Launches ranks as `strategy="ddp"` does, and shards the model instead of wrapping it.

    A checkpoint is an ordinary Lightning file, except that the optimizers' state is beside it, in
    shards, in the folder `<file>.optimizers`.

    Args:
        shard_options: Keywords for `lazyshard.shard`. A model that is sharded already stays as it
            is.
    """

    def __init__(self, **shard_options: _t.Any) -> None:
        self._shard_options = sharding.checked_options(shard_options)
        timeout = shard_options.get("timeout")
        super().__init__(**({} if timeout is None else {"timeout": timeout}))

    @_contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> _t.Any:
        """`configure_model` builds on the host: the whole model may not fit on the device."""
        with super().tensor_init_context(empty_init), _torch.device("cpu"):
            yield

    def model_to_device(self) -> None:
        assert self.model is not None
        sharding.ensure_sharded(self.model, self.root_device, self._shard_options)
        _update_properties(self.model, device=self.root_device)

    def setup(self, trainer: _pl.Trainer) -> None:
        assert self.accelerator is not None and self.model is not None
        self.accelerator.setup(trainer)
        fitting = trainer.state.fn == "fit"
        if fitting and self._layer_sync:
            self.model = self._layer_sync.apply(self.model)
        self.precision_plugin.convert_module(self.model)
        self.model_to_device()
        if fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()

    def teardown(self) -> None:
        """Leaves the model sharded on its device. The stock method moves it to the host."""
        assert self.accelerator is not None and self.cluster_environment is not None
        module = self.lightning_module
        if self._layer_sync and module is not None and module.trainer.state.fn == "fit":
            self.model = self._layer_sync.revert(module)
        self.cluster_environment.teardown()
        self.precision_plugin.teardown()
        self.accelerator.teardown()
        self.checkpoint_io.teardown()

    def save_checkpoint(
        self, checkpoint: dict[str, _t.Any], filepath: _Path, storage_options: _t.Any = None
    ) -> None:
        # Under a new name, so that the file that is there stays usable until it is replaced.
        filepath, token = self.broadcast((filepath, _uuid.uuid4().hex[:12]))
        # Only this plugin is known to have written that very file by the time it returns.
        on_disk = _is_local(filepath) and type(self.checkpoint_io) is _pl.plugins.TorchCheckpointIO
        root, names = _beside(filepath), []
        if on_disk and checkpoint.get("optimizer_states"):
            names = [f"{token}-{index}" for index in range(len(self.optimizers))]
            for name, optimizer in zip(names, self.optimizers):
                state.save_optimizer(root / name, optimizer)
            checkpoint = {
                key: item for key, item in checkpoint.items() if key != "optimizer_states"
            }
            checkpoint[_FOLDERS] = [f"{root.name}/{name}" for name in names]
        if not self.is_global_zero:
            return
        if on_disk and storage_options is None:
            _write(checkpoint, _pathlib.Path(filepath).expanduser())
        else:
            super().save_checkpoint(host_copies.on_host(checkpoint), filepath, storage_options)
        if on_disk:
            for stale in [f for f in root.iterdir() if f.name not in names] if names else [root]:
                _shutil.rmtree(stale, ignore_errors=True)

    def remove_checkpoint(self, filepath: _Path) -> None:
        super().remove_checkpoint(filepath)
        if self.is_global_zero and _is_local(filepath):
            _shutil.rmtree(_beside(filepath), ignore_errors=True)

    def load_checkpoint(
        self, checkpoint_path: _Path, *args: _t.Any, **kwargs: _t.Any
    ) -> dict[str, _t.Any]:
        checkpoint = super().load_checkpoint(checkpoint_path, *args, **kwargs)
        if _FOLDERS in checkpoint:
            home = _pathlib.Path(checkpoint_path).expanduser().resolve().parent  # It may be a link.
            checkpoint["optimizer_states"] = [home / name for name in checkpoint.pop(_FOLDERS)]
        return checkpoint

    def load_model_state_dict(
        self, checkpoint: _t.Mapping[str, _t.Any], strict: bool = True
    ) -> None:
        assert self.model is not None
        if any(parameter.is_meta for parameter in self.model.parameters()):
            self.model_to_device()  # Until then there is nothing to load into.
        super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: _t.Mapping[str, _t.Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"]):
            if isinstance(saved, _pathlib.Path):
                state.load_optimizer(saved, optimizer)
            else:
                state.load_optimizer_state(optimizer, saved)
