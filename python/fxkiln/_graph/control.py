"""The nodes of `Graph.module` that give a size its value, or that hold graphs of their own.

The functions here are only their targets, and say what the arguments are. `PrimitiveInterpreter` runs them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import fx


@dataclass(frozen=True, eq=False)
class Body:
    """A graph of primitives. Its placeholders are what a loop carries, then the `operands` of its node."""

    graph: fx.Graph


def measure(number: Any, symbol: str) -> None:
    """From here on, `symbol` is a size, and has the value of `number`, an i64 of rank 0."""
    raise NotImplementedError


def branch(
    test: Any, then: Body, otherwise: Body, operands: Sequence[Any], symbols: Mapping[str, Any]
) -> Any:
    """`test` is an i64 of rank 0. `symbols` has a result and an axis for each size that it decides."""
    raise NotImplementedError


def loop(count: Any, step: str | None, body: Body, carried: Sequence[Any], operands: Sequence[Any]) -> Any:
    """Runs `body` for each value below `count` of the symbol `step`, and gives what it carries at the end.

    With no count, it runs for as long as the first of those, an i64 of rank 0, is not zero.
    """
    raise NotImplementedError


def is_control(node: fx.Node) -> bool:
    return node.target in (measure, branch, loop)


def bodies_of(node: fx.Node) -> list[Body]:
    arguments: tuple[object, ...] = node.args
    return [each for each in arguments if isinstance(each, Body)]


def given_to_bodies(node: fx.Node) -> list[fx.Node]:
    """What the placeholders of its bodies stand for, when they first run."""
    arguments: Any = node.args
    return [*arguments[3], *arguments[4]] if node.target is loop else list(arguments[3])


def all_nodes(graph: fx.Graph) -> Iterator[fx.Node]:
    """With those of each body, before the node that holds it."""
    for node in graph.nodes:
        for body in bodies_of(node):
            yield from all_nodes(body.graph)
        yield node
