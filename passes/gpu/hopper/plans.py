"""The choices that shape a product on wgmma."""

from dataclasses import dataclass

from ...loops.nodes import Plan


@dataclass(frozen=True, kw_only=True)
class WgmmaProductPlan(Plan):
    """At most `workgroups` share out the tiles of `rows` by `columns` results, `depth` deep at a time.

    A workgroup's two consumers are one team, which halves each tile, or two, which take tiles in turn.
    """

    instruction: str
    rows: int
    columns: int
    depth: int
    stages: int
    teams: int
    workgroups: int
