"""The passes for a CPU, in order."""

from ..passes import emit_kernels
from ..passes.cpu.schedule import (
    multiply_bytes,
    overwrite_residuals,
    pack_operands,
    restate_products,
    round_operands,
    slide_windows,
    spill_rows,
    spread_attention,
    winograd,
)
from ..passes.schedule import choose_plans, plan_updates
from . import loop_passes, torch_passes

PASSES = (
    *torch_passes.PASSES,
    *loop_passes.SIMPLIFY,
    # These need the layouts, and must precede the fusion of epilogues.
    slide_windows.PASS,
    winograd.PASS,
    restate_products.PASS,
    spread_attention.PASS,
    multiply_bytes.PASS,
    *loop_passes.FUSE,
    pack_operands.PASS,
    round_operands.PASS,
    plan_updates.PASS,
    spill_rows.PASS,
    overwrite_residuals.PASS,
    choose_plans.PASS,
    emit_kernels.PASS,
)
