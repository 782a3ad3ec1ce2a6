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

    def check(self, targets: list[tuple["Stored", torch.Tensor]]) -> None:
        """Raises if that is damaged, as far as the format can tell."""

    def identity(self) -> str:
        """Ranks for which this is equal read the same values."""


@dataclasses.dataclass
class Stored:
    """A tensor that has not been read."""

    source: Source
    key: Any
    shape: torch.Size
    dtype: torch.dtype


Add = Callable[[Stored, torch.Tensor], torch.Tensor]  # Notes a tensor to fill, and returns it.


def by_source(
    targets: Iterable[tuple[Stored, torch.Tensor]],
) -> dict[Source, list[tuple[Stored, torch.Tensor]]]:
    groups: dict[Source, list[tuple[Stored, torch.Tensor]]] = {}
    for stored, tensor in targets:
        groups.setdefault(stored.source, []).append((stored, tensor))
    return groups


def read_whole(stored: Stored) -> torch.Tensor:
    whole = torch.empty(stored.shape, dtype=stored.dtype, device="cpu")
    stored.source.fill([(stored, whole)])
    return whole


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
    return (str(cause or first).strip().splitlines() or [type(first).__name__])[0][:200]


def damaged(path: Path, error: BaseException) -> ValueError:
    return ValueError(
        f"{path} is damaged or cut short ({reason_of(error)}). Restore it from a copy"
    )


def check_size(path: Path, most_bytes: int) -> None:
    if (size := path.stat().st_size) > most_bytes:
        raise damaged(path, ValueError(f"it has {size} bytes, and may have {most_bytes}"))


def read_json(path: Path, most_bytes: int) -> dict[str, Any]:
    check_size(path, most_bytes)
    try:
        content = json.loads(path.read_bytes())  # From bytes, it knows each Unicode form and BOM.
    except (ValueError, RecursionError) as error:
        raise damaged(path, error) from error
    if not isinstance(content, dict):
        raise damaged(path, ValueError("it is not a JSON object"))
    return content
