"""The CRC-32 of each stored piece and of the index, in a file that DCP ignores."""

import json
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from lazyshard import _compat
from lazyshard._checkpoint.stored import damaged, read_json

INDEX = ".metadata"
_BLOCK = 1 << 20


def file_name(token: str) -> str:
    return f"checksums.{token}.json"


def crc_of(path: Path, offset: int = 0, length: int | None = None) -> int:
    crc, left = 0, path.stat().st_size if length is None else length
    with open(path, "rb") as file:
        file.seek(offset)
        while block := file.read(min(left, _BLOCK)):
            crc, left = zlib.crc32(block, crc), left - len(block)
    return crc


def name_of(piece: Any) -> str:
    return f"{piece.fqn}{list(piece.offset or ())}"


def _crc_of_piece(folder: Path, metadata: Any, piece: Any) -> tuple[Path, int]:
    name, offset, length = _compat.stored_place(metadata, piece)
    return folder / name, crc_of(folder / name, offset, length)


def compute(folder: Path, metadata: Any) -> dict[str, int]:
    return {name_of(p): _crc_of_piece(folder, metadata, p)[1] for p in metadata.storage_data}


def encode(pieces: dict[str, int], index: bytes) -> bytes:
    return json.dumps(pieces | {INDEX: zlib.crc32(index)}).encode()


class Checksums:
    """Those of the checkpoint in `folder`, if it has any. Making it checks the index."""

    def __init__(self, folder: Path, metadata: Any) -> None:
        self._folder, self._metadata = folder, metadata
        self._sums: dict[str, Any] | None = None
        # The data files name their save, so a file that another save has left is passed over.
        _, first, _ = next(_compat.stored_extents(metadata), ("", "", 0))
        token = re.fullmatch(r"__\d+_\d+\.(\w+)\.distcp", first)
        if token and (path := folder / file_name(token[1])).exists():
            self._path, self._sums = path, read_json(path, most_bytes=1 << 30)
            self._compare(INDEX, folder / INDEX, crc_of(folder / INDEX))

    def _compare(self, name: str, file: Path, crc: int) -> None:
        if self._sums is not None and self._sums.get(name) != crc:
            raise damaged(file, ValueError(f"'{name}' fails its checksum in {self._path.name}"))

    def check(self, pieces: Iterable[Any]) -> None:
        for piece in pieces if self._sums is not None else ():
            self._compare(name_of(piece), *_crc_of_piece(self._folder, self._metadata, piece))
