"""Gradients for which PyTorch's own decompositions make needless passes over memory."""

import torch
from torch import Tensor

from ..rules import rule
from .common import along, aten, positions, widened

_NO_REDUCTION, _MEAN = 0, 1


@rule(aten.nll_loss_backward, aten.nll_loss2d_backward)
def nll_loss_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    total: Tensor,
) -> Tensor:
    """A comparison with the target in place of a scatter, so that it fuses with the softmax's gradient."""
    classes = min(x.dim() - 1, 1)
    target = target.view(1) if x.dim() == 1 else target.unsqueeze(classes)
    valid = (target == ignored) | ((target >= 0) & (target < x.shape[classes]))
    aten._assert_async(valid.all(), "nll_loss: a target is out of range")
    share = widened(grad).view(target.shape) if reduction == _NO_REDUCTION else widened(grad)
    share = -share / total if reduction == _MEAN else -share
    if weight is not None:
        share = share * along(widened(weight), classes, x.dim())
    chosen = positions(x, classes).int() == torch.where(target == ignored, -1, target).int()
    return torch.where(chosen, share, 0).to(x.dtype)
