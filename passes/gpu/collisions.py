"""Which updates of a scatter may reach one element, and the nodes that keep such updates in lists."""

from dataclasses import dataclass

from ..loops.domain import volume
from ..loops.expr import Expr
from ..loops.index import Var
from ..loops.nodes import Scatter, Store

# Up to this many updates to a line are applied in order, which makes a sum repeatable.
MOST_ORDERED = 512
NO_UPDATE = -1


@dataclass(eq=False)
class Link(Scatter):
    """Puts each update at the head of its element's list. `following` gets the head that it replaced."""

    following: Store


@dataclass(eq=False)
class Listed(Scatter):
    """The update at the `head` of an element's list applies them all. Both loads give an update's number."""

    head: Expr
    following: Expr


def colliding_loops(node: Scatter) -> list[Var]:
    return [loop for loop in node.variables if loop not in node.independent and loop.extent != 1]


def has_few_collisions(node: Scatter) -> bool:
    """In every call: an example's size proves nothing."""
    count = volume(colliding_loops(node)).static
    return count is not None and count <= MOST_ORDERED
