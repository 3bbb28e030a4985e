"""Lets one thread trace at a time."""

import contextlib
import importlib
from collections.abc import Iterator


@contextlib.contextmanager
def tracing_alone() -> Iterator[None]:
    """PyTorch 2.13's tracers patch classes and set flags for the whole process, and undo that afterwards.

    The lock is Dynamo's own, so `torch.compile` waits for it too. Modules that import each other in a
    circle, as PyTorch's do, are safe to import under it.
    """
    with importlib.import_module("torch._dynamo").convert_frame.compile_lock:
        yield
