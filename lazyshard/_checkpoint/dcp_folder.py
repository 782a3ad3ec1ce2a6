"""Reads a folder from `save` or torch.distributed.checkpoint."""

import math
import pickle
import reprlib
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lazyshard import _compat
from lazyshard._checkpoint.boxes import boxes_of
from lazyshard._checkpoint.checksums import INDEX, Checksums, crc_of
from lazyshard._checkpoint.protocol import as_parts, chunk_list
from lazyshard._checkpoint.stored import Stored, check_size, damaged, read_json

FORMAT = 1
VERSION_FILE = "lazyshard.json"
_LONGEST_LIST = 1 << 20


class _Properties(TensorProperties):
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        super().__setstate__(state[:5])  # torch 2.15 added the strides, which earlier ones refuse.


class _AnyTorch(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return _Properties if found is TensorProperties else found


def read_metadata(folder: Path) -> Any:
    """As DCP does, but also what a later torch has written."""
    with open(folder / INDEX, "rb") as file:
        return _AnyTorch(file).load()


def check_complete(folder: Path, metadata: Any) -> None:
    """Raises unless a DCP checkpoint has every byte and every element that it lists."""
    sizes: dict[str, int] = {}
    for key, name, end in _compat.stored_extents(metadata):
        if name not in sizes:
            if not (folder / name).is_file():
                raise FileNotFoundError(f"{folder / name} is missing. It holds part of '{key}'")
            sizes[name] = (folder / name).stat().st_size
        if sizes[name] < end:
            raise damaged(folder / name, ValueError(f"'{key}' needs {end} bytes of {sizes[name]}"))
    for key, entry in metadata.state_dict_metadata.items():
        if isinstance(entry, dcp.TensorStorageMetadata):
            count = sum(math.prod(chunk.sizes) for chunk in entry.chunks)
            if count != entry.size.numel():
                raise ValueError(
                    f"{folder} has {count} of the {entry.size.numel()} elements of '{key}'. "
                    "Every rank must save the same model and optimizer"
                )


class DcpFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if (folder / VERSION_FILE).exists():
            version = read_json(folder / VERSION_FILE, most_bytes=64 << 10).get("format")
            if version != FORMAT:
                raise ValueError(
                    f"{folder / VERSION_FILE} gives the format {reprlib.repr(version)}, and this "
                    f"lazyshard reads format {FORMAT}. Upgrade lazyshard"
                )
        check_size(folder / INDEX, most_bytes=1 << 30)
        try:
            self.metadata = read_metadata(folder)
            list(_compat.stored_extents(self.metadata))
        except OSError:
            raise
        except Exception as error:  # A damaged pickle can raise anything.
            raise damaged(folder / INDEX, error) from error
        self._checksums = Checksums(folder, self.metadata)
        check_complete(folder, self.metadata)

    def identity(self) -> str:
        """The index holds an id that is new for each save."""
        return str(crc_of(self.folder / INDEX))

    def check(self, targets: list[tuple[Stored, torch.Tensor]]) -> None:
        entries = self.metadata.state_dict_metadata
        self._checksums.check(
            {
                item.storage_index
                for stored, tensor in targets
                for item in create_read_items_for_chunk_list(
                    stored.key, entries[stored.key], chunk_list(tensor)
                )
            }
        )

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
                raise damaged(folder, error) from error

    def tree(self) -> dict[Any, Any]:
        entries: dict[str, Any] = self.metadata.state_dict_metadata
        leaves: dict[str, Any] = {
            key: None
            for key, entry in entries.items()
            if isinstance(entry, dcp.BytesStorageMetadata)
        }
        self._checksums.check(index for index in self.metadata.storage_data if index.fqn in leaves)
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
    if node and all(isinstance(key, int) and key < _LONGEST_LIST for key in node):
        return [_with_lists(node.get(index)) for index in range(max(node) + 1)]
    return {key: _with_lists(item) for key, item in node.items()}
