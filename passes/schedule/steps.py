"""The order of the scheduling steps."""

from collections.abc import Callable

from ..codegen.backend import Backend
from ..loops.nodes import Node
from ..loops.program import Program
from .attention import fuse_attention
from .fuse import fuse_nodes, keep_rows_private
from .in_place import plan_updates
from .inline import inline_into_rows, inline_maps
from .layout import choose_layouts
from .long_reductions import split_long_reductions
from .phases import hoist_constants, remove_dead_code
from .reductions import expand_softmax, unroll_small_reductions
from .sparse_updates import narrow_updates
from .split_operands import split_operands


def schedule(
    program: Program, backend: Backend, skip: tuple[str, ...], record: Callable[[str, Node, str | None], None]
) -> None:
    """Leaves one node for each kernel. `record` hears of fusions made, or declined with a reason."""

    def inline() -> None:
        if "inline-maps" not in skip:
            inline_maps(program, backend.products_pad)
        remove_dead_code(program)

    remove_dead_code(program)
    unroll_small_reductions(program)
    hoist_constants(program)
    inline()
    if "fuse-attention" not in skip:
        for node, reason in fuse_attention(program):
            record("fuse-attention", node, reason)
        remove_dead_code(program)
    # Must follow attention, which looks for a whole softmax.
    expand_softmax(program)
    inline()
    if "sparse-updates" not in skip:
        narrow_updates(program)
    choose_layouts(program)
    backend.choose_algorithms(program)
    remove_dead_code(program)
    split_long_reductions(program, backend.parallelism)
    fuse_nodes(program, merge="fuse-nodes" not in skip)
    remove_dead_code(program)
    if "inline-maps" not in skip:
        inline_into_rows(program)
        remove_dead_code(program)
    keep_rows_private(program)
    split_operands(program, backend.device)
    backend.prepare_operands(program)
    remove_dead_code(program)
    plan_updates(program)
    if "group-kernels" not in skip:
        backend.group_kernels(program)
