"""Where the native tools are."""

import importlib.util
import os
from pathlib import Path

from .errors import CompileError


def iree_compile_path() -> str:
    """The binary itself: the script of the same name on PATH starts another Python first."""
    spec = importlib.util.find_spec("iree.compiler")
    for directory in (spec and spec.submodule_search_locations) or ():
        path = Path(directory, "_mlir_libs", "iree-compile")
        if os.access(path, os.X_OK):
            return str(path)
    raise CompileError("iree-compile was not found: install iree-base-compiler")
