"""A rule replaces a decomposition of PyTorch's only for a stated reason."""

import pytest
import torch
from torch._decomp import decomposition_table

from fxkiln._base.primitives import PRIMITIVES
from fxkiln._decompose import rules  # noqa: F401  Importing them registers them.
from fxkiln._decompose.registry import REASONS, RULES

pytestmark = pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the reasons are about 2.13")

# A primitive is never decomposed: its rule only makes its operands legal.
SHADOWING = {
    op for op in RULES if str(op) not in PRIMITIVES and (op in decomposition_table or op._can_decompose())
}


def test_a_rule_that_shadows_pytorchs_says_why():
    assert SHADOWING
    assert not sorted(str(op) for op in SHADOWING if op not in REASONS)


def test_no_reason_outlives_what_it_objects_to():
    assert set(REASONS.values()) == {REASONS.get(op) for op in SHADOWING}
