"""Chooses the Vulkan loader and drivers that IREE is to use."""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Any

from ..native import rt
from . import facts, heaps

_LOADER = "libvulkan.so.1"


@functools.cache
def _loader() -> ctypes.CDLL | None:
    """The system's, or else one in the Python environment's `vulkan` directory, whose drivers are added."""
    prefix = Path(sys.prefix, "vulkan")
    drivers = sorted(prefix.glob("share/vulkan/icd.d/*.json"))
    if drivers and not {"VK_DRIVER_FILES", "VK_ICD_FILENAMES"} & os.environ.keys():
        os.environ.setdefault("VK_ADD_DRIVER_FILES", os.pathsep.join(map(str, drivers)))
    for name in (_LOADER, str(prefix / "lib" / _LOADER)):
        with contextlib.suppress(OSError):
            return ctypes.CDLL(name)
    return None


@functools.cache
def facts_by_name() -> dict[str, dict[str, str]]:
    return facts.by_name(loader) if (loader := _loader()) else {}


def hal_driver() -> Any:
    """IREE opens the loader by its name, and so gets the one that is already in the process."""
    if (loader := _loader()) and any(each["hostWindow"] == "yes" for each in facts_by_name().values()):
        heaps.install_loader_without_windows(loader)
        rt.parse_flags(f"--vulkan_libvulkan_search_path={heaps.LIBRARY}")
    return rt.create_hal_driver("vulkan")
