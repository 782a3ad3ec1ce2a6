"""Reads a folder from `save` or torch.distributed.checkpoint."""

import io
import math
import pickle
import reprlib
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from lazyshard import _compat
from lazyshard._checkpoint import pickles
from lazyshard._checkpoint.agreement import Ranks
from lazyshard._checkpoint.boxes import boxes_of
from lazyshard._checkpoint.checksums import INDEX, Checksums, crc_of
from lazyshard._checkpoint.protocol import as_parts, chunk_list
from lazyshard._checkpoint.stored import Stored, check_size, damaged, read_json

FORMAT = 1
VERSION_FILE = "lazyshard.json"
PER_RANK, ABSENT, WORLD = "per_rank", "absent", "world"  # Keys.
_OF_EXTRA = "extra", "random", PER_RANK, ABSENT, WORLD
_LONGEST_LIST = 1 << 20

KeyPath = tuple[Any, ...]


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
            self.metadata = pickles.read_index(folder / INDEX)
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

        class Planner(dcp.DefaultLoadPlanner):
            def load_bytes(self, read_item: Any, value: io.BytesIO) -> None:
                state[read_item.dest_index.fqn] = self.state_dict[read_item.dest_index.fqn] = value

        planner = Planner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            try:
                dcp.load(state, storage_reader=Reader(folder), planner=planner, no_dist=True)
            except dcp.CheckpointException as error:
                raise damaged(folder, error) from error

    def _read_values(self, keys: list[str], may_run_code: bool) -> dict[str, Any]:
        values: dict[str, Any] = dict.fromkeys(keys)
        self._checksums.check(index for index in self.metadata.storage_data if index.fqn in values)
        self._load(values)
        read = {}
        for key, data in values.items():
            try:
                try:
                    read[key] = pickles.read_value(key, io.BytesIO(data.getvalue()))
                except pickle.UnpicklingError as error:
                    if not may_run_code:
                        raise ValueError(str(error)) from error
                    read[key] = torch.load(data, weights_only=False)
            except ValueError:
                raise
            except Exception as error:
                raise damaged(self.folder, error) from error
        return read

    def _paths(self) -> dict[str, KeyPath]:
        known = self.metadata.planner_data or {}
        return {key: tuple(known.get(key, (key,))) for key in self.metadata.state_dict_metadata}

    def _tree_of(self, keys: dict[KeyPath, str], may_run_code: bool) -> dict[Any, Any]:
        entries: dict[str, Any] = self.metadata.state_dict_metadata
        pickled = [
            key for key in keys.values() if isinstance(entries[key], dcp.BytesStorageMetadata)
        ]
        values = self._read_values(pickled, may_run_code)
        tree: dict[Any, Any] = {}
        for (*parents, last), key in keys.items():
            node = tree
            for parent in parents:
                node = node.setdefault(parent, {})
            if key in values:
                node[last] = pickles.Opaque(values[key])
            else:
                node[last] = Stored(self, key, entries[key].size, entries[key].properties.dtype)
        return {key: _with_lists(node) for key, node in tree.items()}

    def tree(self) -> dict[Any, Any]:
        """Without what only a load with `extra` reads."""
        is_ours = (self.folder / VERSION_FILE).exists()
        keys = {
            path: key
            for key, path in self._paths().items()
            if not (is_ours and path[0] in _OF_EXTRA)
        }
        return self._tree_of(keys, may_run_code=True)

    def own_tree(
        self, ranks: Ranks, is_wanted: Callable[[KeyPath], bool]
    ) -> tuple[dict[Any, Any], set[KeyPath]]:
        """With this rank's own values. At another world size no rank has any, and the second
        result lists the paths whose values differed between the ranks.
        """
        paths = self._paths()
        keys = {path: key for key, path in paths.items() if is_wanted(path)}
        owns = [(p[1], p[2:], k) for k, p in paths.items() if p[0] == PER_RANK and is_wanted(p[2:])]
        absent = f"{ABSENT}.{ranks.rank}"
        notes = self._read_values([key for key in (WORLD, absent) if key in paths], False)
        if (world := notes.get(WORLD, ranks.world)) != ranks.world:
            differing = {path for _, path, _ in owns}
            if world[0] == 1:  # Nothing could differ, but the ranks are not all to draw alike now.
                differing.add(("random", "value"))
            return self._tree_of(keys, may_run_code=False), differing
        keys = {path: key for path, key in keys.items() if key not in notes.get(absent, ())}
        keys |= {path: key for rank, path, key in owns if rank == str(ranks.rank)}
        return self._tree_of(keys, may_run_code=False), set()

    def fill(self, targets: list[tuple[Stored, torch.Tensor]]) -> None:
        while targets:  # One key may fill several tensors.
            batch = {stored.key: tensor for stored, tensor in targets}
            targets = [(s, tensor) for s, tensor in targets if batch[s.key] is not tensor]
            self._load({key: as_parts(t.shape, t.dtype, boxes_of(t)) for key, t in batch.items()})


def _with_lists(node: Any) -> Any:
    """DCP's paths have numbers where there was a list, and strings for every key of a dict."""
    if not isinstance(node, dict):
        return node.value if isinstance(node, pickles.Opaque) else node
    if node and all(isinstance(key, int) and key < _LONGEST_LIST for key in node):
        return [_with_lists(node.get(index)) for index in range(max(node) + 1)]
    return {key: _with_lists(item) for key, item in node.items()}
