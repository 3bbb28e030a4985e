"""Loads and runs what fxkiln compiled, with neither PyTorch nor a compiler.

The packages beneath this one are links to fxkiln's own.
"""

from ._base.errors import CallError, ContextError, DeviceError, Error, LoadError, UsageError
from ._base.version import VERSION as __version__  # noqa: F401
from ._runtime.generation.generator import Generator, load_generator
from ._runtime.module import Module, load
from ._runtime.tensors import DeviceTensor
from ._runtime.training.checkpoint import read_checkpoint
from ._runtime.training.step import Step, load_step

__all__ = [
    "CallError",
    "ContextError",
    "DeviceError",
    "DeviceTensor",
    "Error",
    "Generator",
    "LoadError",
    "Module",
    "Step",
    "UsageError",
    "load",
    "load_generator",
    "load_step",
    "read_checkpoint",
]
