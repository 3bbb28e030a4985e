"""A shared library with no code, whose one symbol is an address in this process.

IREE 3.14 opens each GPU driver by a fixed name and asks it for one function, which finds all the others.
Such a library decides which function that is, and making one needs no compiler.
"""

import ctypes
import os
import struct
from pathlib import Path
from typing import Any

_CLOSE_ON_EXEC = 1
_SHARED_OBJECT = 3
_LOAD, _DYNAMIC, _GNU_STACK, _READ_WRITE = 1, 2, 0x6474E551, 6
_HASH, _STRTAB, _SYMTAB, _STRSZ, _SYMENT, _SONAME = 4, 5, 6, 10, 11, 14
_GLOBAL_FUNCTION, _ABSOLUTE = 0x12, 0xFFF1
_HEADER = struct.Struct("=16sH2sIQQQ4sHHHHHH")
_SEGMENT = struct.Struct("=IIQQQQQQ")
_SYMBOL = struct.Struct("=IBBHQQ")
_TAG = struct.Struct("=qQ")


def install(name: str, symbol: str, function: Any) -> None:
    """From now on, opening the library `name` gives one that has `function` as `symbol`."""
    # The descriptor stays open: the loader would take a later library at the same path for this one.
    # Pythons that are built for old systems, as conda's are, have no `os.memfd_create`.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.write(descriptor, _image(name, symbol, ctypes.cast(function, ctypes.c_void_p).value or 0))
    ctypes.CDLL(f"/proc/self/fd/{descriptor}")


def _image(name: str, symbol: str, address: int) -> bytes:
    """An ELF file: its header, three segment headers, the tables, and the tags that point to those."""
    strings = f"\0{symbol}\0{name}\0".encode()
    tables = {
        _SYMTAB: bytes(_SYMBOL.size) + _SYMBOL.pack(1, _GLOBAL_FUNCTION, 0, _ABSOLUTE, address, 0),
        _HASH: struct.pack("=6I", 1, 2, 1, 0, 0, 0),  # One bucket, which leads to the one symbol.
        _STRTAB: strings + bytes(-len(strings) % 8),
    }
    tags, tags_at = {}, _HEADER.size + 3 * _SEGMENT.size
    for tag, table in tables.items():
        tags[tag], tags_at = tags_at, tags_at + len(table)
    tags |= {_STRSZ: len(strings), _SYMENT: _SYMBOL.size, _SONAME: len(symbol) + 2, 0: 0}
    tags_size = len(tags) * _TAG.size
    size = tags_at + tags_size

    with Path("/proc/self/exe").open("rb") as interpreter:
        identity, _, processor, version, _, _, _, flags, *_ = _HEADER.unpack(interpreter.read(_HEADER.size))
    sizes = (_HEADER.size, _SEGMENT.size, 3, 0, 0, 0)
    return b"".join(
        [
            _HEADER.pack(identity, _SHARED_OBJECT, processor, version, 0, _HEADER.size, 0, flags, *sizes),
            _SEGMENT.pack(_LOAD, _READ_WRITE, 0, 0, 0, size, size, os.sysconf("SC_PAGESIZE")),
            _SEGMENT.pack(_DYNAMIC, _READ_WRITE, tags_at, tags_at, tags_at, tags_size, tags_size, 8),
            _SEGMENT.pack(_GNU_STACK, _READ_WRITE, 0, 0, 0, 0, 0, 16),
            *tables.values(),
            *(_TAG.pack(*entry) for entry in tags.items()),
        ]
    )
