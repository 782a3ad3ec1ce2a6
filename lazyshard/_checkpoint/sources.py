"""The formats that `load` reads, each as a tree of nested dicts whose tensors are still on disk."""

import dataclasses
import json
import math
import pickle
import warnings
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed.checkpoint as dcp

from lazyshard import _native, _torch_internals
from lazyshard._checkpoint.agreement import root_cause
from lazyshard._checkpoint.boxes import boxes_of
from lazyshard._checkpoint.protocol import as_parts

FORMAT = 1
VERSION_FILE = "lazyshard.json"

_HUGGING_FACE_FILES = [
    f"{stem}{index}"
    for stem in ("model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin")
    for index in ("", ".index.json")
]
_MOST_MAPPED_BYTES = 16 << 20  # Pages of a mapped file count as this rank's until it is closed.


class Source(Protocol):
    def fill(self, targets: list[tuple["Stored", torch.Tensor]]) -> None:
        """Reads what this rank has of each target."""


@dataclasses.dataclass
class Stored:
    """A tensor that has not been read."""

    source: Source
    key: Any
    shape: torch.Size
    dtype: torch.dtype


def fill(targets: Iterable[tuple[Stored, torch.Tensor]]) -> None:
    by_source: dict[int, list[tuple[Stored, torch.Tensor]]] = {}
    for stored, tensor in targets:
        by_source.setdefault(id(stored.source), []).append((stored, tensor))
    for pairs in by_source.values():
        pairs[0][0].source.fill(pairs)


def map_tree(node: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(node, dict):
        return {key: map_tree(item, kind, convert) for key, item in node.items()}
    if isinstance(node, list):
        return [map_tree(item, kind, convert) for item in node]
    return convert(node) if isinstance(node, kind) else node


def row_of(tensor: torch.Tensor) -> list[int]:
    return list(_native.call("_row_of", tensor))


def reason_of(error: BaseException) -> str:
    """torch.save hides a full disk behind an error of its own."""
    cause: BaseException | None = root_cause(error)
    first = cause
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return (str(cause or first).strip().splitlines() or [type(first).__name__])[0]


def _damaged(path: Path, error: BaseException) -> ValueError:
    return ValueError(
        f"{path} is damaged or cut short ({reason_of(error)}). Restore it from a copy"
    )


def _read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, it knows each Unicode form and BOM.
    except ValueError as error:
        raise _damaged(path, error) from error
    if not isinstance(content, dict):
        raise _damaged(path, ValueError("it is not a JSON object"))
    return content


def check_complete(folder: Path, metadata: Any) -> None:
    """Raises unless a DCP checkpoint has every byte and every element that it lists."""
    sizes: dict[str, int] = {}
    for key, name, end in _torch_internals.stored_extents(metadata):
        if name not in sizes:
            if not (folder / name).is_file():
                raise FileNotFoundError(f"{folder / name} is missing. It holds part of '{key}'")
            sizes[name] = (folder / name).stat().st_size
        if sizes[name] < end:
            raise _damaged(folder / name, ValueError(f"'{key}' needs {end} bytes of {sizes[name]}"))
    for key, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, dcp.TensorStorageMetadata):
            count = sum(math.prod(chunk.sizes) for chunk in entry.chunks)
            if count != entry.size.numel():
                raise ValueError(
                    f"{folder} has {count} of the {entry.size.numel()} elements of '{key}'. "
                    "Every rank must save the same model and optimizer"
                )


class _Dcp:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if (folder / VERSION_FILE).exists():
            version = _read_json(folder / VERSION_FILE).get("format")
            if version != FORMAT:
                raise ValueError(
                    f"{folder / VERSION_FILE} gives the format {version!r}, and this lazyshard "
                    f"reads format {FORMAT}. Upgrade lazyshard"
                )
        try:
            self.metadata = dcp.FileSystemReader(folder).read_metadata()
        except (pickle.UnpicklingError, EOFError, AttributeError, ValueError) as error:
            raise _damaged(folder / ".metadata", error) from error
        check_complete(folder, self.metadata)

    def _load(self, state: dict[str, Any]) -> None:
        folder, metadata = self.folder, self.metadata

        class Reader(dcp.FileSystemReader):
            def read_metadata(self, *_: Any, **__: Any) -> Any:
                return metadata

        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            try:
                dcp.load(state, storage_reader=Reader(folder), planner=planner, no_dist=True)
            except dcp.CheckpointException as error:
                raise _damaged(folder, error) from error

    def tree(self) -> dict[Any, Any]:
        entries: dict[str, Any] = self.metadata.state_dict_metadata
        leaves: dict[str, Any] = {
            key: None
            for key, entry in entries.items()
            if isinstance(entry, dcp.BytesStorageMetadata)
        }
        self._load(leaves)
        tree: dict[Any, Any] = {}
        for key, entry in entries.items():
            *parents, last = (self.metadata.planner_data or {}).get(key, (key,))
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = (
                leaves[key]
                if key in leaves
                else Stored(self, key, entry.size, entry.properties.dtype)
            )
        return {key: _with_lists(node) for key, node in tree.items()}

    def fill(self, targets: list[tuple[Stored, torch.Tensor]]) -> None:
        while targets:  # One key may fill several tensors.
            batch = {stored.key: tensor for stored, tensor in targets}
            targets = [(s, tensor) for s, tensor in targets if batch[s.key] is not tensor]
            self._load({key: as_parts(t.shape, t.dtype, boxes_of(t)) for key, t in batch.items()})


def _with_lists(node: Any) -> Any:
    """DCP's paths have numbers where there was a list, and strings for every key of a dict."""
    if not isinstance(node, dict):
        return node
    if node and all(isinstance(key, int) for key in node):
        return [_with_lists(node.get(index)) for index in range(max(node) + 1)]
    return {key: _with_lists(item) for key, item in node.items()}


class _Safetensors:
    def __init__(self, path: Path) -> None:
        self.path = path

    def _open(self) -> Any:
        import safetensors

        try:
            return safetensors.safe_open(self.path, framework="pt", device="cpu")
        except safetensors.SafetensorError as error:
            raise _damaged(self.path, error) from error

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
                    box.data.copy_(file.get_tensor(stored.key)[box.slices()])
                    mapped += box.data.nbytes


class _Pickle:
    def __init__(self, path: Path) -> None:
        self.path = path

    def tree(self) -> dict[Any, Any]:
        with open(self.path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise _damaged(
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
            raise _damaged(self.path, error) from error
        tree = map_tree(content, torch.Tensor, lambda t: Stored(self, t, t.shape, t.dtype))
        return dict(enumerate(tree)) if isinstance(tree, list) else tree

    def fill(self, targets: list[tuple[Stored, torch.Tensor]]) -> None:
        for stored, tensor in targets:
            for box in boxes_of(tensor):
                box.data.copy_(stored.key.detach()[box.slices()])


def _open_index(path: Path) -> dict[Any, Any]:
    files = _read_json(path).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(name, str) for name in files.values()):
        raise ValueError(f"{path} has no weight_map from keys to file names")
    for name in files.values():
        if name.endswith(".json") or not (path.parent / name).is_file():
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
            return _Dcp(path).tree()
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
