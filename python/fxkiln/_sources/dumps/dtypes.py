"""Names of element types."""

from typing import Any

import torch

from ..._base.errors import ReadError
from ..._graph import specs

_SPELLINGS = {"i1": "bool", "b8": "bool"}
_SPELLINGS |= {f"si{bits}": f"i{bits}" for bits in (8, 16, 32, 64)}
_SPELLINGS |= {f"ui{bits}": f"u{bits}" for bits in (8, 16, 32, 64)}
_SPELLINGS |= {str(dtype).removeprefix("torch."): name for name, dtype in specs.DTYPES.items()}


def respell_dtype(name: str) -> str:
    """The signature's name for one of MLIR's, FX's or NumPy's. An unknown name is kept."""
    return _SPELLINGS.get(name, name)


def dtype_name(dtype: Any, line: int | None) -> str:
    if not isinstance(dtype, torch.dtype):
        raise ReadError(f"{str(dtype)[:40]!r} is not a dtype", line=line)
    return specs.dtype_name(dtype)
