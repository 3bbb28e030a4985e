"""Nests in which each point walks a stretch of elements in order, which data may choose."""

from dataclasses import dataclass

from .expr import Expr
from .index import Var
from .nodes import Nest, Store


@dataclass(eq=False)
class Segments(Nest):
    """At each point, the reduction of its store's value over the turns of `place` from `start` to `stop`.

    Those two are i64, depend only on the first of `variables`, and are clamped to the loop.
    """

    place: Var
    reduction: str
    start: Expr
    stop: Expr
    store: Store

    @property
    def loops(self) -> tuple[Var, ...]:
        """The segments share out `place`, so this is about the work that is done."""
        return self.place, *self.variables[1:]


@dataclass(eq=False)
class Deal(Nest):
    """One step of a radix sort. Each point goes backwards along `axis`, and where it is `inside`, takes one
    from the i32 of `counter` and writes `store` at the element that the counter then names.

    The counter's value is ignored, and so is the last of the store's indices.
    """

    axis: Var
    inside: Expr
    counter: Store
    store: Store

    @property
    def loops(self) -> tuple[Var, ...]:
        return *self.variables, self.axis
