"""A large tensor that passes around a branch lives in memory that the module keeps and reports."""

import torch

ROWS, COLUMNS = 300, 256


def around_a_branch(x, flag):
    wide = x.sin()
    return wide * torch.cond(flag.sum() > 0, lambda v: v + 1, lambda v: v - 1, (wide.sum(0),))


def test_the_report_counts_what_is_handed_over(matches_eager):
    x = torch.randn(ROWS, COLUMNS)
    module = matches_eager(around_a_branch, x, torch.ones(1))
    assert x.nbytes <= module.report.workspace_bytes < 2 * x.nbytes
    first, second = module(x, torch.ones(1)), module(-x, -torch.ones(1))
    torch.testing.assert_close(first, around_a_branch(x, torch.ones(1)), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(second, around_a_branch(-x, -torch.ones(1)), atol=1e-3, rtol=1e-4)
