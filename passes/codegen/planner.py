"""Lists the ways to generate a node's kernel, and judges one that comes from elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

from ..._base.errors import UsageError
from ..loops.nodes import Node, Plan

P = TypeVar("P", bound=Plan)
N = TypeVar("N", bound=Node)
E = TypeVar("E")


class Planner(ABC, Generic[P]):
    """For one node. A plan that meets no objection gives a correct kernel, however slow."""

    plan_type: type[P]

    @abstractmethod
    def proposals(self) -> Iterator[P]:
        """Best first, and only on demand: a compile that does not tune takes one."""

    @abstractmethod
    def objections(self, plan: P) -> Iterator[str]:
        """Why the plan cannot work. Only the first is asked for, so each may rely on those before it."""

    def candidates(self) -> Iterator[P]:
        seen = set()
        for plan in self.proposals():
            if plan not in seen and self.objection_to(plan) is None:
                yield plan
            seen.add(plan)

    def objection_to(self, plan: Plan | None) -> str | None:
        if not isinstance(plan, self.plan_type):
            return f"this node takes a {self.plan_type.__name__}"
        for item in fields(plan):
            # A count may be zero only where that is its default.
            value, least = getattr(plan, item.name), 0 if item.default == 0 else 1
            if item.type is int and (type(value) is not int or value < least):
                return f"{item.name} must be a whole number, at least {least}"
        return next(self.objections(plan), None)

    def accepted(self, plan: Plan | None) -> P:
        if (reason := self.objection_to(plan)) is not None:
            raise UsageError(f"cannot follow {plan}: {reason}")
        assert isinstance(plan, self.plan_type)
        return plan


@dataclass(frozen=True)
class Generator(Generic[E]):
    """One node's kernel: what reports call it, its planner, and what emits it from an accepted plan."""

    kind: str
    planner: Planner[Any]
    emit: Callable[[E, Any, Any], None]  # Takes the planner too, which has already studied the node.

    @staticmethod
    def fixed(kind: str, node: N, emit: Callable[[E, N], None]) -> "Generator[E]":
        return Generator(kind, _FixedPlanner(), lambda emitter, *_: emit(emitter, node))

    def run(self, emitter: E, plan: Plan | None) -> None:
        self.emit(emitter, self.planner, self.planner.accepted(plan))


@dataclass(frozen=True)
class FixedPlan(Plan):
    """Of a kernel that is generated in only one way."""


class _FixedPlanner(Planner[FixedPlan]):
    plan_type = FixedPlan

    def proposals(self) -> Iterator[FixedPlan]:
        yield FixedPlan()

    def objections(self, plan: FixedPlan) -> Iterator[str]:
        yield from ()


def unless_among(plan: Plan, name: str, allowed: Collection[object]) -> Iterator[str]:
    if getattr(plan, name) not in allowed:
        yield f"{name} must be {' or '.join(map(repr, allowed))}"


def unless_multiple(plan: Plan, name: str, unit: int) -> Iterator[str]:
    if getattr(plan, name) % unit:
        yield f"{name} must be a multiple of {unit}"
