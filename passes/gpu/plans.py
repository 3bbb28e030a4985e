"""The choices that shape a GPU kernel."""

from dataclasses import dataclass

from ..loops.nodes import Plan


@dataclass(frozen=True, kw_only=True)
class GpuMapPlan(Plan):
    threads: int
    width: int  # Neighbouring elements for each thread.
    crossed: bool = False  # Whether runs of threads go along the loop that a transposed operand lies along.


@dataclass(frozen=True, kw_only=True)
class GpuRowsPlan(Plan):
    team: int  # Threads for one row.
    rows: int  # In one workgroup.
    width: int  # Neighbouring columns for each thread.
    by_row: bool = False  # Whether neighbouring threads take neighbouring rows.


@dataclass(frozen=True, kw_only=True)
class GpuScanPlan(Plan):
    team: int  # Threads for one line.
    lines: int  # In one workgroup.


@dataclass(frozen=True, kw_only=True)
class GpuProductPlan(Plan):
    """A workgroup sums `rows` by `columns` results, from tiles of the operands that are `depth` deep.

    It is `down` by `across` of whatever issues the instruction, threads or warps, for each of `slices` of k.
    """

    instruction: str
    rows: int
    columns: int
    depth: int
    down: int
    across: int
    slices: int = 1
    stages: int  # Of each tile in shared memory: one being multiplied, and the rest on their way.


@dataclass(frozen=True, kw_only=True)
class GpuAttentionPlan(Plan):
    """A workgroup computes `queries` by `columns` results, from tiles of `keys` that are `depth` deep."""

    instruction: str
    queries: int
    keys: int
    depth: int
    columns: int
    blocks: int = 1  # Of rows, for each thread or warp. All of them use each key that it reads.


@dataclass(frozen=True, kw_only=True)
class GroupPlan(Plan):
    members: tuple[Plan, ...]  # All for one size of workgroup.
