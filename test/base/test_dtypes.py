"""The table of element types, against the libraries whose spellings it holds."""

import iree.runtime as rt
import pytest
import torch

from fxkiln._base import dtypes
from fxkiln._graph.specs import DTYPES
from fxkiln.passes.loops.dtypes import limits, promote


@pytest.mark.parametrize("row", dtypes.TABLE.values(), ids=dtypes.TABLE)
def test_each_row_agrees_with_pytorch_numpy_and_iree(row):
    theirs = DTYPES[row.name]
    assert row.bits == 8 * theirs.itemsize == 8 * dtypes.NUMPY[row.name].itemsize
    assert row.bits == 8 * rt.HalElementType.dense_byte_count(getattr(rt.HalElementType, row.hal))
    assert row.scalar_type == torch.ops.prim.dtype(torch.empty(0, dtype=theirs))
    assert (row.kind == "float") == theirs.is_floating_point
    assert dtypes.name_of(theirs) == dtypes.name_of(dtypes.NUMPY[row.name]) == row.name
    if row.kind in ("signed", "unsigned"):
        assert limits(row.name) == (torch.iinfo(theirs).min, torch.iinfo(theirs).max)


def test_promotion_is_pytorchs():
    names = [name for name in dtypes.TABLE if name not in ("u16", "u32", "u64")]  # It promotes none of these.
    for left in names:
        for right in names:
            assert DTYPES[promote(left, right)] == torch.promote_types(DTYPES[left], DTYPES[right])
