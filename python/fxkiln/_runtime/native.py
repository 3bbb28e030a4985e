"""IREE's extension module. The package `iree.runtime` around it would add a twentieth to a cold start."""

import os
from typing import TYPE_CHECKING

# It is the package that reads this variable, as it is imported.
if TYPE_CHECKING or os.environ.get("IREE_PY_RUNTIME_FLAGS"):
    from iree.runtime import _binding as rt
else:
    from iree._runtime.libs import _runtime as rt

__all__ = ["rt"]
