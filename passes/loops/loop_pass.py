"""What a pass over the loop IR is, and how it says what it did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._base.report import Report, Rewrite
from ..step import Decline, Step
from .nodes import Node
from .program import Program


@dataclass(frozen=True)
class Replacement:
    """`nodes` take one node's place, and may include it. `rule` names what was done, for the report."""

    rule: str
    nodes: Sequence[Node]


@dataclass
class Log:
    """What one pass did to one function."""

    pass_name: str
    function: str
    entries: list[Rewrite] = field(default_factory=list)

    def applied(self, node: Node, rule: str) -> None:
        self._add(node, rule, None)

    def declined(self, node: Node, reason: str) -> None:
        self._add(node, self.pass_name.removeprefix("fuse-"), reason)

    def _add(self, node: Node, rule: str, reason: str | None) -> None:
        location = node.origins[0].location if node.origins else ""
        self.entries.append(Rewrite(self.pass_name, self.function, rule, location, reason))


@dataclass(frozen=True)
class LoopPass(Step):
    """`run` changes one program. It is given the target's back end, and a log."""

    run: Callable[[Program, Any, Log], None]


@dataclass(frozen=True)
class PrecisionPass(Step):
    """`run` changes all the programs together. It is given `precision`, `keep_f32` and a log for each."""

    run: Callable[[Sequence[Program], str | None, Sequence[str], Sequence[Log], Report], None]


def replace_nodes(program: Program, log: Log, rule: Callable[[Node], Replacement | Decline | None]) -> None:
    """Tries `rule` on each node in turn. None means that the node is not its pattern."""
    nodes: list[Node] = []
    for node in program.nodes:
        outcome = rule(node)
        if isinstance(outcome, Replacement):
            log.applied(node, outcome.rule)
        elif isinstance(outcome, Decline):
            log.declined(node, outcome.reason)
        nodes += outcome.nodes if isinstance(outcome, Replacement) else [node]
    program.nodes = nodes
