"""IREE's extension module. The package `iree.runtime` around it would add a twentieth to a cold start."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from iree.runtime import _binding as rt
else:
    from iree._runtime.libs import _runtime as rt

__all__ = ["rt"]
