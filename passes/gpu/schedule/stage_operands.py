"""Copies an operand that TMA cannot address into a layout that it can, where wgmma then pays. Exact."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

from ...loops.buffer import Buffer
from ...loops.domain import extents_of, indices_of, variables_for, volume
from ...loops.expr import TRUE, Expr, guarded, load, substitute
from ...loops.index import Index, Var, ceil_div, flatten
from ...loops.loop_pass import Log, LoopPass, Replacement, replace_nodes
from ...loops.nodes import Contraction, Map, Node, Store
from ...loops.program import Program
from ...loops.quantised import is_decoded
from ...schedule.phases import is_static, remove_dead_code
from ...step import Decline
from ..backend import GpuBackend
from ..device import Device
from ..hopper.boxes import UNIT, guarded_load
from ..hopper.matmul_plan import WgmmaPlanner, takes_wgmma, warpgroup_instruction
from ..matmul_plan import operands_of

# A copy at each call costs a launch, and a pass over the operand, which must then be used this many times.
_LEAST_FLOPS, _LEAST_USES = 2**26, 64
# How much larger than what it reads a copy may be: one of a convolution's windows would be far larger.
_MOST_GROWTH = 2

# The nest that makes a copy, and what the product then reads.
Copy = tuple[Map, Expr]
# An operand, its m or n, and its k.
_Read = tuple[Expr, Var, tuple[Var, ...]]


def _copy(variables: Sequence[Var], innermost: int, value: Expr, dtype: str) -> Map:
    """Lines are padded to multiples of 16 bytes. Nothing reads the padding."""
    shape = list(extents_of(variables))
    shape[innermost] = ceil_div(shape[innermost], UNIT) * UNIT
    order = (*(axis for axis in range(len(shape)) if axis != innermost), innermost)
    store = Store(Buffer(tuple(shape), dtype, order=order), indices_of(variables), value)
    copy = Map(tuple(variables), [store])
    if value.is_constant and is_static(copy):
        copy.at_load, store.buffer.role = True, "derived"
    return copy


def _with_channels_last(node: Contraction, value: Expr, dtype: str) -> Copy | None:
    """Of the whole of a convolution's input, which the product still pads."""
    inside, tests = guarded_load(value)
    source = inside.args[0] if inside.op == "round_to" else inside
    if len(node.k) == 1 or source.op != "load":
        return None
    channels = [axis for axis, index in enumerate(source.indices) if node.k[-1] in index.variables]
    is_mostly_read = source.buffer.numel.example <= _MOST_GROWTH * volume(source.variables).example
    if len(channels) != 1 or not is_mostly_read:
        return None
    variables = variables_for(source.buffer.shape)
    copy = _copy(variables, channels[0], load(source.buffer, indices_of(variables)), dtype)
    read = load(copy.stores[0].buffer, source.indices)
    return copy, guarded(reduce(Expr.__and__, tests, TRUE), read, 0)


def _as_matrix(node: Contraction, side: int, dtype: str) -> Copy | None:
    operand = operands_of(node)[side]
    variables = [*{node.batch} & operand.value.variables, operand.row, operand.k]
    read = sum(each.buffer.numel.example for each in operand.value.loads)
    if volume(variables).example > _MOST_GROWTH * read:
        return None
    copy = _copy(variables, len(variables) - (1 if operand.along_k else 2), operand.value, dtype)
    k: Index = flatten(indices_of(node.k), extents_of(node.k))
    return copy, substitute(copy.stores[0].target, {operand.k: k})


def _options(node: Contraction, side: int, dtype: str) -> Iterator[Copy]:
    value, uses = ((node.lhs, node.n), (node.rhs, node.m))[side]
    if is_decoded(value):
        return
    pays = node.flops >= _LEAST_FLOPS and uses.extent.example >= _LEAST_USES
    for copy in filter(None, (_with_channels_last(node, value, dtype), _as_matrix(node, side, dtype))):
        if pays or copy[0].at_load:
            copy[0].origins = node.origins
            yield copy


def _staged(node: Node, device: Device, made: dict[_Read, Copy]) -> Replacement | Decline | None:
    if type(node) is not Contraction or (instruction := warpgroup_instruction(node, device)) is None:
        return None
    if (obstacle := WgmmaPlanner(node, device, instruction).obstacle) is None:
        return None
    keys = (node.lhs, node.m, node.k), (node.rhs, node.n, node.k)
    lefts, rights = (
        [None, *([made[key]] if key in made else _options(node, side, instruction.operand))]
        for side, key in enumerate(keys)
    )
    pairs = [(left, right) for left in lefts for right in rights][1:]
    for left, right in () if node.at_load else sorted(pairs, key=lambda pair: None not in pair):
        staged = replace(node, lhs=left[1] if left else node.lhs, rhs=right[1] if right else node.rhs)
        if takes_wgmma(staged, device):
            new = {
                key: copy for key, copy in zip(keys, (left, right), strict=True) if copy and key not in made
            }
            made |= new
            return Replacement("copied for TMA", [*(copy for copy, _ in new.values()), staged])
    return Decline(f"it takes the older kernel, since {obstacle}")


def stage_operands(program: Program, backend: GpuBackend, log: Log) -> None:
    made: dict[_Read, Copy] = {}
    replace_nodes(program, log, lambda node: _staged(node, backend.gpu, made))
    remove_dead_code(program)


PASS = LoopPass("stage-operands", stage_operands, optional=True)
