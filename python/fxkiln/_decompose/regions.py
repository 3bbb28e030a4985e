"""The bodies of branches and loops. They are traced in line, and moved to graphs of their own at the end."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import fx

from .._graph import control
from .._graph.nodes import REAL, SIZE


@dataclass(eq=False)
class Region:
    parent: "Region | None" = None
    has_guards: bool = False
    # Its trace was given up, so not even its guards are kept.
    is_abandoned: bool = False

    def lineage(self) -> list["Region"]:
        """Itself, and those around it."""
        return [self, *(self.parent.lineage() if self.parent else ())]


def parameter() -> None:
    """The target of a node that stands for what a loop carries into one step."""


def is_inside(node: fx.Node, region: Region) -> bool:
    return node.op == "call_function" and region in node.meta["region"].lineage()


def outline_bodies(graph: fx.Graph) -> None:
    """Until now a control node has `meta["regions"]`, and in place of each body its parameters and results.

    What a body reads from outside becomes an operand of that node.
    """
    if not (holders := [node for node in graph.nodes if "regions" in node.meta]):
        return
    for node in holders:
        arguments: list[Any] = list(node.args)
        places = (1, 2) if node.target is control.branch else (2,)
        regions = node.meta.pop("regions")
        members = [_members(node, region) for region in regions]
        operands: dict[fx.Node, None] = {}
        for place, own in zip(places, members, strict=True):
            inside = set(own)
            read = [*(source for each in own for source in each.all_input_nodes), *arguments[place][1]]
            operands |= dict.fromkeys(each for each in read if each not in inside and not _is_scalar(each))
        for place, own in zip(places, members, strict=True):
            parameters, results = arguments[place]
            arguments[place] = _body([*parameters, *operands], own, results, node)
        arguments[3 if node.target is control.branch else 4] = list(operands)
        node.args = tuple(arguments)
        # What stays was first needed inside, and is needed again afterwards: a size, or a view.
        for member in (member for own in reversed(members) for member in reversed(own)):
            if not member.users:
                graph.erase_node(member)


def _is_scalar(node: fx.Node) -> bool:
    return node.target in (SIZE, REAL)


def _members(holder: fx.Node, region: Region) -> list[fx.Node]:
    found, node = [], holder.prev
    while node.op != "root":
        found += [node] if is_inside(node, region) else []
        node = node.prev
    return found[::-1]


def _body(
    parameters: Sequence[fx.Node], members: Sequence[fx.Node], results: Sequence[fx.Node], holder: fx.Node
) -> control.Body:
    graph, copies = fx.Graph(), {}
    for node in parameters:
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = dict(node.meta)

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in copies:
            copies[node] = graph.node_copy(node, copy_of)
        return copies[node]

    for node in members:
        copy_of(node)
    graph.output(tuple(map(copy_of, results))).meta["fxkiln"] = holder.meta["fxkiln"]
    return control.Body(graph)
