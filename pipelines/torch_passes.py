"""The passes on the torch dialect, which every target starts with."""

from ..passes import (
    check_backend_contract,
    decompose_addmm,
    fold_constants,
    fuse_gelu,
    fuse_layer_norm,
    fuse_softmax,
    simplify_layout,
)

PASSES = (
    decompose_addmm.PASS,
    fold_constants.PASS,
    simplify_layout.PASS,
    fuse_layer_norm.PASS,
    fuse_softmax.PASS,
    fuse_gelu.PASS,
    check_backend_contract.PASS,
)
