"""The planner and the generator for each kind of node."""

from functools import partial
from typing import Any

from ..._base.errors import UsageError
from ..codegen.backend import Site
from ..codegen.planner import Generator
from ..loops.nodes import Attention, Check, Contraction, Map, Node, Plan, Rows, Scan, Scatter, Sort
from ..loops.quantised import QuantisedProduct
from ..loops.stepwise import Deal, Segments
from .cooperative.attention import CooperativeAttentionPlanner, generate_cooperative_attention
from .device import Device
from .elementwise import generate_check, generate_map
from .elementwise_plan import MapPlanner
from .emitter import GpuEmitter
from .groups import Group
from .hopper import matmul as hopper
from .hopper.attention import generate_attention
from .hopper.attention_plan import planner_for
from .hopper.matmul_plan import HopperProductPlanner, WgmmaPlanner, warpgroup_instruction
from .instructions import INSTRUCTIONS
from .matmul import generate_matmul, generate_matmuls
from .matmul_plan import ProductPlanner
from .narrow.kernel import generate_all_quantised, generate_quantised
from .narrow.plan import QuantisedPlanner
from .patches import generate_patches
from .patches_plan import PatchPlanner
from .planner import GroupPlanner
from .plans import GroupPlan
from .rows import generate_rows
from .rows_plan import RowsPlanner
from .scan import ScanPlanner, generate_scan
from .scatter import generate_scatter
from .sort import generate_sort
from .stepwise import generate_stepwise
from .windows import Windowed


def generator_for(node: Node, device: Device, tf32: bool, site: Site) -> Generator[GpuEmitter]:
    match node:
        case Group():
            return _for_group(node, [generator_for(member, device, tf32, site) for member in node.members])
        case Windowed():
            return Generator("convolution", PatchPlanner(node, device, tf32), generate_patches)
        case Contraction():
            kind = "convolution" if len(node.k) > 1 else "matmul"
            planner = ProductPlanner(node, device, tf32)
            if instruction := warpgroup_instruction(node, device):
                both = HopperProductPlanner(WgmmaPlanner(node, device, instruction), planner)
                return Generator(kind, both, hopper.generate_matmul)
            return Generator(kind, planner, generate_matmul)
        case QuantisedProduct():
            kind = f"{'convolution' if len(node.k) > 1 else 'matmul'}_int{node.bits}"
            return Generator(kind, QuantisedPlanner(node, device), generate_quantised)
        case Attention() if device.api == "vulkan":
            planned = CooperativeAttentionPlanner(node, device)
            return Generator("attention", planned, generate_cooperative_attention)
        case Attention():
            return Generator("attention", planner_for(node, device), generate_attention)
        case Map():
            return Generator("elementwise", MapPlanner(node, device), generate_map)
        case Rows():
            return Generator("rows", RowsPlanner(node, device), generate_rows)
        case Scan():
            return Generator("scan", ScanPlanner(node, device), generate_scan)
        case Check():
            return Generator.fixed("check", node, partial(generate_check, site=site))
        case Scatter():
            return Generator.fixed("scatter", node, generate_scatter)
        case Segments() | Deal():
            return Generator.fixed("sort" if isinstance(node, Deal) else "segments", node, generate_stepwise)
        case Sort():
            return Generator.fixed("sort", node, generate_sort)
    raise UsageError(f"a GPU has no kernel for a {type(node).__name__}: run the passes before choose-plans")


def _for_group(group: Group, members: list[Generator[GpuEmitter]]) -> Generator[GpuEmitter]:
    types = {type(member) for member in group.members}
    are_quantised = all(isinstance(member, QuantisedProduct) for member in group.members)
    if types not in ({Map}, {Rows}, {Contraction}) and not (types and are_quantised):
        raise UsageError(
            "the members of a group must be all Map, all Rows or all Contraction, or all quantised"
        )
    if any(member.plan is not None for member in group.members):
        raise UsageError("the plan of a group's member belongs in its GroupPlan")
    planners: list[Any] = [member.planner for member in members]

    def emit(g: GpuEmitter, _: GroupPlanner, plan: GroupPlan) -> None:
        if are_quantised:
            generate_all_quantised(g, planners, plan.members)
            return
        if types == {Contraction}:
            is_hopper = isinstance(planners[0], HopperProductPlanner)
            (hopper.generate_matmuls if is_hopper else generate_matmuls)(g, planners, plan.members)
            return
        for member, own in zip(members, plan.members, strict=True):
            member.emit(g, member.planner, own)

    kinds = [member.kind for member in members]
    return Generator("convolution" if "convolution" in kinds else kinds[0], GroupPlanner(planners), emit)


def engine_suffix(plan: Plan | None) -> str:
    """Tells the kernels that use matrix units apart, in reports."""
    if isinstance(plan, GroupPlan):
        return engine_suffix(plan.members[0])
    name = getattr(plan, "instruction", None)
    return next(
        (f"_{each.engine}" for each in INSTRUCTIONS if each.name == name and each.engine != "fma"), ""
    )
