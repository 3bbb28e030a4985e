"""Backward operations that have a rule or a kernel of their own, against eager."""

import pytest
import torch

import fxkiln

aten = torch.ops.aten


def filter_gradient(grad, x, stride, padding, size):
    """The operands are stored with channels last, as they are inside a network."""
    grad, x = grad.permute(0, 3, 1, 2), x.permute(0, 3, 1, 2)
    weight = x.new_zeros(grad.shape[1], x.shape[1], size, size)
    geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1
    return aten.convolution_backward(grad, x, weight, None, *geometry, [False, True, False])[1]


def test_filter_gradients_in_each_form(matches_eager):
    def gradients(grad, x, large, few):
        return (
            filter_gradient(grad, x, 1, 1, 3),
            filter_gradient(grad, large, 2, 1, 3),
            filter_gradient(grad, few, 2, 2, 5),
        )

    def operands(images):
        shapes = (18, 21, 20), (18, 21, 17), (36, 41, 16), (35, 42, 3)
        return tuple(torch.randn(images, *shape) + 0.5 for shape in shapes)

    spoilt = operands(2)
    spoilt[1][0, 0, 0, 3] = torch.inf
    shapes = [{0: torch.export.Dim("images")}] * 4
    module = matches_eager(gradients, *operands(3), also=[operands(2), spoilt], dynamic_shapes=shapes)
    assert [dispatch.kind for dispatch in module.report.dispatches].count("winograd") == 1


def test_embedding_loss_and_norm_gradients(matches_eager):
    def gradients(grad, tokens, scores, target, weights, mask):
        total, length = weights.sum(), grad[0, :, :1]
        return (
            [aten.embedding_dense_backward(grad, tokens, rows, 2, False) for rows in (5, 100)],
            aten.nll_loss_backward(grad[0, :, 0], scores, target, weights, 0, 1, total),
            aten.nll_loss_backward(grad[0, 0, 0], scores, target, None, 1, 1, total),
            aten.nll_loss_backward(grad[0, 0, 0], scores[0], target[0], weights, 2, -100, total),
            aten.nll_loss2d_backward(
                total, scores.view(1, 4, 3, 2), tokens[:1].view(1, 3, 2) % 4, weights, 1, 1, total
            ),
            aten._weight_norm_interface_backward(
                grad[1], scores, length.contiguous(), scores.norm(2, 1, True), 0
            ),
            aten.softshrink_backward(grad[0], scores, 0.5),
            aten.masked_scatter_backward(scores, mask, [5, 5]),
        )

    tokens, target = torch.randint(5, (3, 6)), torch.tensor([0, 1, 2, 3, 1, 0])
    arguments = torch.randn(3, 6, 4), tokens, torch.randn(6, 4), target, torch.rand(4), torch.rand(4) < 0.6
    module = matches_eager(gradients, *arguments)
    with pytest.raises(fxkiln.CallError, match="out of range"):
        module(*arguments[:3], target + 1, *arguments[4:])
