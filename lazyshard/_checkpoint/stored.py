"""Tensors that are still on disk, and what the readers of every format share."""

import dataclasses
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Protocol

import torch

from lazyshard._checkpoint.agreement import root_cause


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


Add = Callable[[Stored, torch.Tensor], torch.Tensor]  # Notes a tensor to fill, and returns it.


def fill(targets: Iterable[tuple[Stored, torch.Tensor]]) -> None:
    by_source: dict[int, list[tuple[Stored, torch.Tensor]]] = {}
    for stored, tensor in targets:
        by_source.setdefault(id(stored.source), []).append((stored, tensor))
    for pairs in by_source.values():
        pairs[0][0].source.fill(pairs)


def allocate_whole(node: Any, add: Add) -> Any:
    """`node`, with a host tensor for each stored one."""
    empty = lambda stored: torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    return map_tree(node, Stored, lambda stored: add(stored, empty(stored)))


def map_tree(node: Any, kind: type, convert: Callable[[Any], Any]) -> Any:
    if isinstance(node, dict):
        return {key: map_tree(item, kind, convert) for key, item in node.items()}
    if isinstance(node, list):
        return [map_tree(item, kind, convert) for item in node]
    return convert(node) if isinstance(node, kind) else node


def reason_of(error: BaseException) -> str:
    """torch.save hides a full disk behind an error of its own."""
    cause: BaseException | None = root_cause(error)
    first = cause
    while cause is not None and not isinstance(cause, OSError):
        cause = cause.__context__
    return (str(cause or first).strip().splitlines() or [type(first).__name__])[0]


def damaged(path: Path, error: BaseException) -> ValueError:
    return ValueError(
        f"{path} is damaged or cut short ({reason_of(error)}). Restore it from a copy"
    )


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # From bytes, it knows each Unicode form and BOM.
    except ValueError as error:
        raise damaged(path, error) from error
    if not isinstance(content, dict):
        raise damaged(path, ValueError("it is not a JSON object"))
    return content
