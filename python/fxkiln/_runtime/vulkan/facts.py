"""Asks the Vulkan loader for the features and limits of a device that IREE 3.14 does not report."""

import ctypes
import struct

from . import matrices
from .heaps import MemoryProperties

_INSTANCE_CREATE_INFO = 1
_MOST_DEVICES = 64
# Byte offsets in VkPhysicalDeviceFeatures and VkPhysicalDeviceProperties, whose layouts are fixed.
_FEATURES = {"shaderFloat64": 156, "shaderInt64": 160, "shaderInt16": 164}
_LIMITS = {"maxComputeSharedMemorySize": 512, "maxComputeWorkGroupInvocations": 528}
_NAME = slice(20, 276)


def by_name(loader: ctypes.CDLL) -> dict[str, dict[str, str]]:
    instance = ctypes.c_void_p()
    if loader.vkCreateInstance(struct.pack("I60x", _INSTANCE_CREATE_INFO), None, ctypes.byref(instance)):
        return {}
    try:
        count, handles = ctypes.c_uint32(_MOST_DEVICES), (ctypes.c_void_p * _MOST_DEVICES)()
        if loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), handles) < 0:
            return {}
        return dict(_describe(loader, instance, ctypes.c_void_p(each)) for each in handles[: count.value])
    finally:
        loader.vkDestroyInstance(instance, None)


def _describe(
    loader: ctypes.CDLL, instance: ctypes.c_void_p, device: ctypes.c_void_p
) -> tuple[str, dict[str, str]]:
    features, properties = (ctypes.create_string_buffer(1024) for _ in range(2))
    loader.vkGetPhysicalDeviceFeatures(device, features)
    loader.vkGetPhysicalDeviceProperties(device, properties)
    facts = {name: "yes" if _word(features.raw, at) else "no" for name, at in _FEATURES.items()}
    facts |= {name: str(_word(properties.raw, at)) for name, at in _LIMITS.items()}
    memory = MemoryProperties()
    loader.vkGetPhysicalDeviceMemoryProperties(device, ctypes.byref(memory))
    facts["hostWindow"] = "yes" if memory.windows() else "no"
    facts["cooperativeMatrices"] = " ".join(matrices.listed(loader, instance, device))
    return properties.raw[_NAME].partition(b"\0")[0].decode(errors="replace"), facts


def _word(data: bytes, offset: int) -> int:
    return int(struct.unpack_from("I", data, offset)[0])
