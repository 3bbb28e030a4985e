"""The passes for CUDA and Vulkan, in order."""

from ..passes import emit_kernels
from ..passes.gpu.schedule import (
    decode_products,
    expand_fourier,
    fuse_windows,
    group_kernels,
    pack_operands,
    restate_products,
    restate_scatters,
    skip_hidden_keys,
    split_scans,
    spread_attention,
    stage_operands,
)
from ..passes.schedule import choose_plans, plan_updates
from . import loop_passes, torch_passes

PASSES = (
    *torch_passes.PASSES,
    *loop_passes.SIMPLIFY,
    # These need the layouts, and must precede the fusion of epilogues.
    decode_products.PASS,
    restate_products.PASS,
    restate_scatters.PASS,
    expand_fourier.PASS,
    split_scans.PASS,
    skip_hidden_keys.PASS,
    spread_attention.PASS,
    *loop_passes.FUSE,
    pack_operands.PASS,
    # Must follow pack-operands, since it chooses tiles for the operands as they then are.
    fuse_windows.PASS,
    # Must follow fuse-windows, whose kernels have no use for the copies.
    stage_operands.PASS,
    plan_updates.PASS,
    # Must follow plan-updates, which makes the order of the kernels final.
    group_kernels.PASS,
    choose_plans.PASS,
    emit_kernels.PASS,
)
