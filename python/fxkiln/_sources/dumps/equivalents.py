"""Operations that dumps call but the dispatcher lacks, written with those that it has."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..._decompose.rules.quantised import OPERATIONS


def copy_in_dim_order(x: Tensor, *, dtype: Any = None, **_: Any) -> Tensor:
    return x.to(dtype or x.dtype, copy=True)


def interpolate(x: Tensor, size: Any, scale_factor: Any, mode: str, *options: Any) -> Tensor:
    """TorchScript's builtin. ONNX imports pass align_corners=False even where it does not apply."""
    align_corners, *rest = options
    return F.interpolate(x, size, scale_factor, mode, align_corners or None, *rest)  # type: ignore[no-any-return]


EQUIVALENTS: dict[tuple[str, str], Any] = {
    **OPERATIONS,
    ("dim_order_ops", "_to_dim_order_copy"): copy_in_dim_order,
    ("dim_order_ops", "_clone_dim_order"): copy_in_dim_order,
    ("aten", "__interpolate"): interpolate,
}
