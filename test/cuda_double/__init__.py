"""A test double for the CUDA driver, which interprets PTX. See README.md."""

from .control import configured, counting, live_bytes, live_graphs
from .driver_calls import DriverError, call, current_device, fetch
from .library import environment

__all__ = [
    "DriverError",
    "call",
    "configured",
    "counting",
    "current_device",
    "environment",
    "fetch",
    "live_bytes",
    "live_graphs",
]
