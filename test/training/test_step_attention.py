"""A training step through attention, whose scores it never stores."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fxkiln


class Attend(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.project, self.dropout = nn.Linear(16, 48), dropout

    def forward(self, x, mask=None):
        q, k, v = self.project(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        return F.scaled_dot_product_attention(q, k, v, mask, self.dropout, is_causal=mask is None)


def loss_fn(model, *batch):
    return model(*batch).square().mean()


def compiled(model, batch, target, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    return fxkiln.compile_step(model, loss_fn, optimizer, batch, target=target, **options)


def update_of(model, step, batch):
    before = model.project.weight.detach().clone()
    step(*batch)
    return model.project.weight.detach() - before


@pytest.mark.slow
def test_memory_grows_linearly_even_with_dropout(each_target):
    short, long = (
        compiled(Attend(dropout=0.1), (torch.randn(1, tokens, 16),), each_target).report.workspace_bytes
        for tokens in (512, 4096)
    )
    assert long <= 8.5 * short


@pytest.mark.slow
def test_dropout_drops_the_same_scores_in_every_kernel(each_target, assert_close):
    batch, updates = (torch.randn(1, 400, 16),), []
    for skip in ([], ["fuse-attention"]):
        torch.manual_seed(0)
        model = Attend(dropout=0.3)
        updates.append(update_of(model, compiled(model, batch, each_target, skip=skip, seed=1), batch))
    assert_close(*updates, 1e-3)


@pytest.mark.slow
def test_a_row_that_a_finite_mask_hides_wholly(each_target, assert_close):
    torch.manual_seed(0)
    mask = torch.zeros(1030, 1030)
    mask[:50], mask[:, 300:] = torch.finfo(torch.float32).min, torch.finfo(torch.float32).min
    model, batch = Attend(), (torch.randn(1, 1030, 16), mask)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        (gradient,) = torch.autograd.grad(loss_fn(model, *batch), model.project.weight)
    step = compiled(model, batch, each_target)
    assert [each.rule for each in step.report.fused].count("attention gradient") == 3
    assert_close(update_of(model, step, batch), -gradient, 1e-3)
