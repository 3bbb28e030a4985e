"""Files of weights: writes IREE parameter archives (.irpa), and indexes those and .safetensors.

IREE 3.14's own archive writer needs every tensor in memory at once, and its readers keep no element types.
"""

import contextlib
import json
import os
import struct
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from .._base import dtypes
from .._base.errors import LoadError
from .._base.signature import TensorType

# Magic, major and minor version, header size, next header, flags, entry count, then the offset and
# length of the entry, metadata and storage segments.
_HEADER = struct.Struct("<4sHH4Q6Q")
# Size, type, flags, name range, metadata range, alignment, storage range.
_ENTRY = struct.Struct("<QIQ2Q2QQ2Q")
_DATA_ENTRY = 2
_ENTRY_ALIGNMENT = 16
DATA_ALIGNMENT = 64
PROGRESS = "fxkiln:progress"  # The entry that makes an archive a training step's checkpoint.
_METADATA_VERSION = 1
_CHUNK_BYTES = 1 << 20
_MAX_INDEX_BYTES = 1 << 28


class WeightFile:
    """An open file. Holding the descriptor keeps the contents when the name is replaced."""

    def __init__(self, descriptor: int, label: str) -> None:
        self.descriptor = descriptor
        self.label = label
        weakref.finalize(self, os.close, descriptor).atexit = False
        self._stamp = self._current_stamp()
        self.size = self._stamp[0]

    @staticmethod
    def open(path: Path) -> "WeightFile":
        try:
            with path.open("rb") as file:
                return WeightFile(os.dup(file.fileno()), str(path))
        except OSError as error:
            raise LoadError(f"cannot read the weights in {path}: {error.strerror}") from error

    def _current_stamp(self) -> tuple[int, int]:
        status = os.fstat(self.descriptor)
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._current_stamp() != self._stamp:
            raise LoadError(
                f"{self.label} was overwritten while a module used it: load the module again, "
                "and replace such files by renaming"
            )

    def read(self, offset: int, length: int) -> bytes:
        if offset + length <= self.size and length <= _MAX_INDEX_BYTES:
            data = os.pread(self.descriptor, length, offset)
            if len(data) == length:
                return data
        raise LoadError(f"{self.label} is truncated or damaged")


@dataclass(frozen=True)
class Stored:
    """Where the dense row-major bytes of a tensor lie."""

    file: WeightFile
    offset: int
    length: int
    type: TensorType
    checksum: int | None = None

    def chunks(self) -> Iterator[bytes]:
        """Raises at the end if they are damaged."""
        crc = 0
        for chunk in self._unchecked():
            crc = crc if self.checksum is None else zlib.crc32(chunk, crc)
            yield chunk
        if self.checksum not in (None, crc):
            raise LoadError(f"{self.file.label} is damaged: the checksum of a tensor does not match")

    def _unchecked(self) -> Iterator[bytes]:
        self.file.check_unchanged()
        for start in range(0, self.length, _CHUNK_BYTES):
            yield self.file.read(self.offset + start, min(_CHUNK_BYTES, self.length - start))

    def is_intact(self) -> bool:
        return self.checksum is None or self.checksum == checksum(self._unchecked())


def checksum(chunks: Iterable[Any]) -> int:
    crc = 0
    for chunk in chunks:
        crc = zlib.crc32(chunk, crc)
    return crc


def _align(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


def write(
    file: BinaryIO, types: Mapping[str, TensorType], contents: Callable[[str], Iterable[Any]]
) -> dict[str, int]:
    """Writes an archive one tensor at a time, index last, and returns each tensor's CRC-32."""
    storage_start = _align(_HEADER.size, DATA_ALIGNMENT)
    file.write(bytes(storage_start))
    checksums: dict[str, int] = {}
    entries, strings, offset = bytearray(), bytearray(), 0
    for name, tensor_type in types.items():
        crc = 0
        for chunk in contents(name):
            crc = zlib.crc32(chunk, crc)
            file.write(chunk)
        checksums[name] = crc
        length = dtypes.byte_count(tensor_type)
        file.write(bytes(-length % DATA_ALIGNMENT))

        key = name.encode()
        facts = {"fxkiln": _METADATA_VERSION, "dtype": tensor_type.dtype, "shape": tensor_type.shape}
        metadata = json.dumps({**facts, "crc32": crc}).encode()
        ranges = (len(strings), len(key), len(strings) + len(key), len(metadata))
        entries += _ENTRY.pack(_ENTRY.size, _DATA_ENTRY, 0, *ranges, DATA_ALIGNMENT, offset, length)
        entries += bytes(-len(entries) % _ENTRY_ALIGNMENT)
        strings += key + metadata
        offset += _align(length, DATA_ALIGNMENT)

    file.write(entries + strings)
    entry_start = storage_start + offset
    segments = (entry_start, len(entries), entry_start + len(entries), len(strings), storage_start, offset)
    file.seek(0)
    file.write(_HEADER.pack(b"IRPA", 0, 0, _HEADER.size, 0, 0, len(types), *segments))
    file.flush()
    return checksums


def index(file: WeightFile) -> dict[str, Stored]:
    """The tensors in an .irpa that fxkiln wrote, or in a .safetensors file."""
    start = file.read(0, min(9, file.size))
    if not start.startswith(b"IRPA") and start[8:] != b"{":
        raise LoadError(f"{file.label} is neither a .safetensors nor an .irpa file")
    try:
        tensors = dict(_index_irpa(file) if start.startswith(b"IRPA") else _index_safetensors(file))
        for stored in tensors.values():
            sized = stored.type.dtype not in dtypes.NUMPY or stored.length == dtypes.byte_count(stored.type)
            if not sized or not 0 <= stored.offset <= stored.offset + stored.length <= file.size:
                raise ValueError("a tensor lies outside the file")
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, struct.error) as error:
        raise LoadError(f"{file.label} is truncated or damaged") from error
    return tensors


def contents_at(path: Path) -> dict[str, Stored]:
    """The tensors in the file at `path`, and none if there is no such file of weights."""
    with contextlib.suppress(LoadError, OSError):
        if path.is_file():
            return index(WeightFile.open(path))
    return {}


def _index_irpa(file: WeightFile) -> Iterator[tuple[str, Stored]]:
    count, *segments = _HEADER.unpack(file.read(0, _HEADER.size))[6:]
    entries, strings, storage_start = file.read(*segments[:2]), file.read(*segments[2:4]), segments[4]
    stride = _align(_ENTRY.size, _ENTRY_ALIGNMENT)
    for number in range(count):
        key, key_length, text, text_length, _, offset, length = _ENTRY.unpack_from(entries, number * stride)[
            3:
        ]
        facts = json.loads(strings[text : text + text_length] or "{}")
        if facts.get("fxkiln") != _METADATA_VERSION:
            raise LoadError(
                f"{file.label} was not written by this version of fxkiln, so the types of its tensors are "
                "unknown: pass the weights as a .safetensors file"
            )
        tensor_type = TensorType(facts["dtype"], tuple(facts["shape"]))
        stored = Stored(file, storage_start + offset, length, tensor_type, int(facts["crc32"]))
        yield strings[key : key + key_length].decode(), stored


def _index_safetensors(file: WeightFile) -> Iterator[tuple[str, Stored]]:
    header_length = int.from_bytes(file.read(0, 8), "little")
    for name, facts in json.loads(file.read(8, header_length)).items():
        if name != "__metadata__":
            begin, end = map(int, facts["data_offsets"])
            tensor_type = TensorType(facts["dtype"].lower(), tuple(facts["shape"]))
            yield name, Stored(file, 8 + header_length + begin, end - begin, tensor_type)
