"""Hides from IREE the small window through which the host sees a card that has no resizable BAR.

IREE 3.14 puts everything in memory that is both on the device and visible to the host, if there is any, and
tries no other when that is full. On such a card it is about 256 MiB, however much the card has.
"""

import ctypes
import functools
from typing import Any

from .. import alias_library
from ..lifetime import keep_forever

LIBRARY = "libfxkiln-vulkan.so"
_DEVICE_LOCAL, _HOST_VISIBLE = 1, 2
_QUERY = b"vkGetPhysicalDeviceMemoryProperties2"
_QUERY_HEADER_BYTES = 16


class _Type(ctypes.Structure):
    _fields_ = (("flags", ctypes.c_uint32), ("heap", ctypes.c_uint32))


class _Heap(ctypes.Structure):
    _fields_ = (("size", ctypes.c_uint64), ("flags", ctypes.c_uint32))


class MemoryProperties(ctypes.Structure):
    _fields_ = (
        ("type_count", ctypes.c_uint32),
        ("types", _Type * 32),
        ("heap_count", ctypes.c_uint32),
        ("heaps", _Heap * 16),
    )

    def windows(self) -> list[Any]:
        """The types that the host can see, and that reach only part of the device's memory."""
        local = [kind for kind in self.types[: self.type_count] if kind.flags & _DEVICE_LOCAL]
        whole = max((self.heaps[kind.heap].size for kind in local), default=0)
        return [kind for kind in local if kind.flags & _HOST_VISIBLE and self.heaps[kind.heap].size < whole]


_Finder = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
_Query = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


def install_loader_without_windows(loader: ctypes.CDLL) -> None:
    """Makes `LIBRARY` the same as `loader`, except that windows have no properties, so nothing picks them."""
    find = ctypes.cast(loader.vkGetInstanceProcAddr, _Finder)

    @functools.cache
    def filtered(query_address: int) -> Any:
        def query(device: int, answer: int) -> None:
            _Query(query_address)(device, answer)
            for kind in MemoryProperties.from_address(answer + _QUERY_HEADER_BYTES).windows():
                kind.flags = 0

        return _Query(query)

    def find_filtered(instance: int | None, name: bytes) -> int | None:
        address: int | None = find(instance, name)
        return (
            ctypes.cast(filtered(address), ctypes.c_void_p).value if address and name == _QUERY else address
        )

    keep_forever(finder := _Finder(find_filtered))
    alias_library.install(LIBRARY, "vkGetInstanceProcAddr", finder)
