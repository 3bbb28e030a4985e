"""Keeps objects that native code points to."""

import ctypes


def keep_forever(value: object) -> None:
    """Exempts `value` from destruction, even at interpreter exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
