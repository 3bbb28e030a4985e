"""The devices that this process has open."""

import os
import threading

from .._base.errors import DeviceError
from .cuda.device import CudaDevice
from .device import Device
from .discovery import DeviceInfo

_open_devices: dict[tuple[str, int], Device] = {}
_opening = threading.Lock()
_gpus_lost_to_fork: set[str] = set()


def open_device(info: DeviceInfo, threads: int) -> Device:
    """Modules share one device, and so one thread pool, for each name and thread count."""
    key = (info.name, threads if info.kind == "cpu" else 0)
    with _opening:
        if key not in _open_devices:
            _open_devices[key] = CudaDevice(info) if info.kind == "cuda" else Device(info, key[1])
        return _open_devices[key]


def check_not_forked(kind: str) -> None:
    if kind in _gpus_lost_to_fork:
        raise DeviceError(
            f"{kind} was in use before this process was forked, and its driver does not survive that\n"
            "  try: start processes with the spawn method, or load the module after the fork"
        )


def _forget_devices() -> None:
    """A forked child has none of the devices' threads."""
    global _opening
    _gpus_lost_to_fork.update(device.info.kind for device in _open_devices.values() if not device.is_host)
    _open_devices.clear()
    _opening = threading.Lock()


os.register_at_fork(after_in_child=_forget_devices)
