"""The passes on the loop IR that every target shares: those before its own, and those between them."""

from ..passes import lower_to_loops, narrow_weights
from ..passes.schedule import (
    choose_layouts,
    expand_softmax,
    form_rows,
    fuse_attention,
    fuse_nodes,
    hoist_constants,
    inline_into_rows,
    inline_maps,
    privatise_rows,
    round_halves,
    slice_updates,
    sparse_updates,
    split_operands,
    split_reductions,
    split_sorts,
    unroll_reductions,
)

SIMPLIFY = (
    lower_to_loops.PASS,
    # These two must precede all fusion, while each node is still one operation.
    round_halves.PASS,
    narrow_weights.PASS,
    unroll_reductions.PASS,
    hoist_constants.PASS,
    inline_maps.PASS,
    fuse_attention.PASS,
    # Must follow fuse-attention, which looks for a whole softmax.
    expand_softmax.PASS,
    inline_maps.PASS,
    sparse_updates.PASS,
    slice_updates.PASS,
    choose_layouts.PASS,
    split_sorts.PASS,
)
FUSE = (
    split_reductions.PASS,
    fuse_nodes.PASS,
    form_rows.PASS,
    inline_into_rows.PASS,
    privatise_rows.PASS,
    split_operands.PASS,
)
