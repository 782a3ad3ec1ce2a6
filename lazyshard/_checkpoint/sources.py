"""The formats that `load` reads, each as a tree of nested dicts whose tensors are still on disk."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

from lazyshard._checkpoint import packed
from lazyshard._checkpoint.agreement import identity_of_file
from lazyshard._checkpoint.boxes import boxes_of
from lazyshard._checkpoint.dcp_folder import DcpFolder
from lazyshard._checkpoint.stored import Stored, damaged, map_tree, read_json
from lazyshard._core.wrappers import is_wrapper, peeled

_HUGGING_FACE_FILES = [
    f"{stem}{index}"
    for stem in ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]
_MOST_MAPPED_BYTES = 16 << 20  # Pages of a mapped file count as this rank's until it is closed.


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path

    def check(self, targets: list[tuple[Stored, torch.Tensor]]) -> None:
        """These formats' readers check no sums."""

    def identity(self) -> str:
        return identity_of_file(self.path)


class _Safetensors(_File):
    def _open(self) -> Any:
        import safetensors

        try:
            return safetensors.safe_open(self.path, framework="pt", device="cpu")
        except safetensors.SafetensorError as error:
            raise damaged(self.path, error) from error

    def tree(self) -> dict[Any, Any]:
        tree = {}
        with self._open() as file:
            for key in list(file.keys()):
                part = file.get_slice(key)
                shape = torch.Size(part.get_shape())
                sample = part[:0] if shape and shape.numel() else file.get_tensor(key)
                tree[key] = Stored(self, key, shape, sample.dtype)
        return tree

    def fill(self, targets: list[tuple[Stored, torch.Tensor]]) -> None:
        todo = [(stored, box) for stored, tensor in reversed(targets) for box in boxes_of(tensor)]
        while todo:
            with self._open() as file:
                mapped = 0
                while todo and mapped < _MOST_MAPPED_BYTES:
                    stored, box = todo.pop()
                    box.to_write().copy_(file.get_tensor(stored.key)[box.slices()])
                    mapped += box.data.nbytes


def _unpacked(node: Any) -> Any:
    """With quantized weights and state as `save` has them."""
    if isinstance(node, list):
        return list(map(_unpacked, node))
    if not isinstance(node, dict):
        return peeled(node) if is_wrapper(node) else node
    if "param_groups" in node:
        return map_tree(node, torch.Tensor, packed.described)
    return {key: _unpacked(item) for key, item in packed.flattened(node).items()}


class _Pickle(_File):
    def tree(self) -> dict[Any, Any]:
        with open(self.path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise damaged(
                    self.path, ValueError("it is not the zip file that torch.save writes")
                )
        try:
            content = torch.load(self.path, map_location="cpu", weights_only=True, mmap=True)
        except pickle.UnpicklingError as error:
            raise ValueError(
                f"{self.path} is not a state dict that torch.load(weights_only=True) can read. "
                "Save model.state_dict(), not the model"
            ) from error
        except (RuntimeError, EOFError, KeyError, IndexError) as error:
            raise damaged(self.path, error) from error
        tree = map_tree(
            _unpacked(content), torch.Tensor, lambda t: Stored(self, t, t.shape, t.dtype)
        )
        return dict(enumerate(tree)) if isinstance(tree, list) else tree

    def fill(self, targets: list[tuple[Stored, torch.Tensor]]) -> None:
        for stored, tensor in targets:
            for box in boxes_of(tensor):
                box.to_write().copy_(stored.key.detach()[box.slices()])


def _open_index(path: Path) -> dict[Any, Any]:
    files = read_json(path, most_bytes=64 << 20).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ValueError(f"{path} has no weight_map from keys to file names")
    for name in dict.fromkeys(files.values()):
        if name.lower().endswith(".json") or not (path.parent / name).is_file():
            raise FileNotFoundError(f"{path.parent / name} is missing. {path.name} lists it")
    trees = {name: open_tree(path.parent / name) for name in dict.fromkeys(files.values())}
    for key, name in files.items():
        if key not in trees[name]:
            raise ValueError(f"{path.parent / name} lacks '{key}', which {path.name} places there")
    return {key: trees[name][key] for key, name in files.items()}


def open_tree(path: Path) -> dict[Any, Any]:
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if path.is_dir():
        if (path / ".metadata").exists():
            return DcpFolder(path).tree()
        for name in _HUGGING_FACE_FILES:
            if (path / name).exists():
                return open_tree(path / name)
        raise FileNotFoundError(
            f"{path} holds no checkpoint: it has no .metadata, model.safetensors, "
            "model.safetensors.index.json or pytorch_model.bin"
        )
    if path.suffix.lower() == ".json":
        return _open_index(path)
    tree = (_Safetensors if path.suffix.lower() == ".safetensors" else _Pickle)(path).tree()
    if not isinstance(tree, dict):
        raise ValueError(f"{path} holds no state dict. Save model.state_dict() in it")
    return tree
