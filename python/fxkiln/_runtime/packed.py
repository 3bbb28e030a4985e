"""`NAME.vmfb.packed`: what a CPU module makes of its weights at load, kept for later loads to map.

It is only a cache. It is an archive of blocks, whose names say which code made them of which weights. One
that is absent, damaged or stale is made again, and if it cannot be written the module keeps its own copy.
"""

import contextlib
import errno
import hashlib
import mmap
import os
import stat
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .._base import files
from .._base.errors import LoadError
from .._base.signature import TensorType
from . import archive, pages
from .archive import Stored, WeightFile
from .device import Device, mapped
from .program import CompiledProgram
from .weights import verify

FORMAT_VERSION = 1
# Less is packed as quickly as a file is opened.
LEAST_BYTES = 4 << 20


@dataclass(frozen=True)
class Blocks:
    """`views` may point into `mapping`, which is of `file`."""

    views: list[Any]
    mapping: mmap.mmap | None = None
    file: WeightFile | None = None


def is_worthwhile(program: CompiledProgram, weights: Mapping[str, Stored]) -> bool:
    if os.environ.get("FXKILN_PACKED", "").lower() in ("0", "off", "false", "no"):
        return False
    return sum(weights[name].length for name in program.manifest.streamed if name in weights) >= LEAST_BYTES


class PackedFile:
    """`weights` have not been verified. Those that a load then reads are verified here."""

    def __init__(self, module: Path, program: CompiledProgram, weights: Mapping[str, Stored]) -> None:
        self._module, self._path = module, module.with_name(f"{module.name}.packed")
        streamed = set(program.manifest.streamed)
        self._streamed = {name: stored for name, stored in weights.items() if name in streamed}
        self._others = {name: stored for name, stored in weights.items() if name not in streamed}
        digest = hashlib.sha256(program.code)
        for name, stored in sorted(weights.items()):
            crc = archive.checksum(stored.chunks()) if stored.checksum is None else stored.checksum
            digest.update(f"{name}\0{crc}\0".encode())
        self._prefix = f"fxkiln:packed:{FORMAT_VERSION}:{digest.hexdigest()}"
        # It gives the weights away, so nobody may read it who may not read them.
        self._mode = 0o666
        for file in {stored.file for stored in weights.values()}:
            self._mode &= stat.S_IMODE(os.fstat(file.descriptor).st_mode) | 0o600

    def verify_all(self) -> None:
        verify(self._streamed | self._others)

    def blocks(self, device: Device, pack: Callable[[], list[Any]]) -> Blocks:
        if found := self._found(device, self._others):
            return found
        # Of processes that start together, one packs and the others then find its file.
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                files.lock(stack.enter_context(self._module.open("rb")).fileno())
            if found := self._found(device, self._others):
                return found
            self.verify_all()
            views = pack()
            try:
                self._write(views)
            except OSError as error:
                warnings.warn(
                    f"cannot write {self._path} ({error.strerror}), so each load packs the weights anew\n"
                    "  try: load the module once where that file can be written, or set FXKILN_PACKED=0",
                    stacklevel=2,
                )
                return Blocks(views)
            return self._found(device, {}) or Blocks(views)

    def _names(self, count: int) -> list[str]:
        return [f"{self._prefix}:{number}/{count}" for number in range(count)]

    def _found(self, device: Device, also: Mapping[str, Stored]) -> Blocks | None:
        """Verifies `also` at the same time, and gives None if any of it all is damaged."""
        stored = archive.contents_at(self._path)
        if not stored or list(stored) != self._names(len(stored)):
            return None
        if any(each.checksum is None or each.offset % archive.DATA_ALIGNMENT for each in stored.values()):
            return None
        file = next(iter(stored.values())).file
        try:
            verify({**also, **stored})
            mapping = mmap.mmap(file.descriptor, 0, access=mmap.ACCESS_READ)
        except (LoadError, OSError):
            return None
        pages.advise_huge(mapping)
        start = np.frombuffer(mapping, np.uint8).ctypes.data
        views = [device.borrow(start + s.offset, s.length, (s.length,), "u8") for s in stored.values()]
        return Blocks(views, mapping, file)

    def _write(self, views: list[Any]) -> None:
        arrays = dict(zip(self._names(len(views)), (mapped(v, v.byte_length) for v in views), strict=True))
        files.remove_abandoned_drafts(self._path)
        # Or each load would fill the disk for a moment, at the cost of whatever else is writing to it.
        disk = os.statvfs(self._path.parent)
        if disk.f_bavail * disk.f_frsize < sum(array.size for array in arrays.values()):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if self._path.is_symlink() or (self._path.exists() and not self._path.is_file()):
            raise OSError(errno.EEXIST, "it is not a plain file")
        with files.drafting(self._path) as draft:
            if (mode := draft.path.stat().st_mode & 0o777) & ~self._mode:
                draft.path.chmod(mode & self._mode)
            types = {name: TensorType("u8", array.shape) for name, array in arrays.items()}
            archive.write(draft.file, types, lambda name: [arrays[name]])
            draft.path.replace(draft.destination)
