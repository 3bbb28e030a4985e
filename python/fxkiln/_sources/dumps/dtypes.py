"""Names of element types."""

from typing import Any

import torch

from ..._base.dtypes import SHORT_NAMES, TABLE
from ..._base.errors import ReadError
from ..._graph import specs

_SPELLINGS = {"b8": "bool", **SHORT_NAMES, **{row.mlir: name for name, row in TABLE.items()}}


def respell_dtype(name: str) -> str:
    """The signature's name for one of MLIR's, FX's or NumPy's. An unknown name is kept."""
    return _SPELLINGS.get(name, name)


def dtype_name(dtype: Any, line: int | None) -> str:
    if not isinstance(dtype, torch.dtype):
        raise ReadError(f"{str(dtype)[:40]!r} is not a dtype", line=line)
    return specs.dtype_name(dtype)
