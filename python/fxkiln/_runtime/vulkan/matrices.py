"""Asks which cooperative matrices a device multiplies, which IREE 3.14 only counts."""

import ctypes
from collections.abc import Iterator, Mapping

_PROPERTIES = 1000506001  # VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR
_EXTENSION = b"VK_KHR_cooperative_matrix"
_EXTENSION_BYTES, _COMPUTE_STAGE, _SUBGROUP_SCOPE = 260, 0x20, 3
# By VkComponentTypeKHR: the operands that kernels use, and the type of their sums.
_TYPES = {(0, 1): "f16", (1000141000, 1): "bf16", (3, 5): "i8"}


class _Listed(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_uint32),
        ("next", ctypes.c_void_p),
        ("shape", ctypes.c_uint32 * 3),
        ("types", ctypes.c_uint32 * 4),
        ("saturates", ctypes.c_uint32),
        ("scope", ctypes.c_uint32),
    )


_Finder = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_char_p)
_Query = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


def listed(loader: ctypes.CDLL, instance: ctypes.c_void_p, device: ctypes.c_void_p) -> Iterator[str]:
    """Each as in f16.16x16x16."""
    count = ctypes.c_uint32()
    loader.vkEnumerateDeviceExtensionProperties(device, None, ctypes.byref(count), None)
    extensions = ctypes.create_string_buffer(count.value * _EXTENSION_BYTES)
    loader.vkEnumerateDeviceExtensionProperties(device, None, ctypes.byref(count), extensions)
    if _EXTENSION + b"\0" not in extensions.raw:
        return
    find = ctypes.cast(loader.vkGetInstanceProcAddr, _Finder)
    query = _Query(find(instance, b"vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"))
    query(device, ctypes.byref(count), None)
    rows = (_Listed * count.value)(*[_Listed(_PROPERTIES)] * count.value)
    if query(device, ctypes.byref(count), rows) < 0:
        return
    for row in rows[: count.value]:
        a, b, c, result = row.types
        if (a, c) in _TYPES and (a, c) == (b, result) and row.scope == _SUBGROUP_SCOPE and not row.saturates:
            yield f"{_TYPES[a, c]}.{'x'.join(map(str, row.shape))}"


def features(facts: Mapping[str, str]) -> set[str]:
    """Each matrix that a kernel can use, with each size of subgroup that it can ask for."""
    has = all(facts.get(name) == "yes" for name in ("cooperativeMatrix", "subgroupSizeControl"))
    if not has or not int(facts.get("requiredSubgroupSizeStages", "0"), 16) & _COMPUTE_STAGE:
        return set()
    least, most = int(facts["minSubgroupSize"]), int(facts["maxSubgroupSize"])
    return {
        f"cooperativeMatrix.{matrix}.subgroup{1 << power}"
        for matrix in facts.get("cooperativeMatrices", "").split()
        if not matrix.startswith("bf16") or facts.get("shaderBFloat16CooperativeMatrix") == "yes"
        for power in range(least.bit_length() - 1, most.bit_length())
    }
