"""Puts the plans that tuning chose ahead of the back end's own."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .._base.errors import ReadError, UsageError
from ..passes.codegen.backend import Backend
from ..passes.codegen.fingerprint import Fingerprint
from ..passes.loops.nodes import Node, Plan
from ..passes.loops.text.parser import statements_of
from ..passes.loops.text.value_parser import ValueParser
from . import backend, parse_target
from .target import Options, Target


def parse_plan(text: str) -> Plan:
    match statements_of(text.strip()):
        case [ast.Expr(value=tree)]:
            plan: Plan = ValueParser({}, {}).value(tree, Plan)
            return plan
    raise ReadError("expected one plan")


class GivenPlans:
    """A back end for `choose-plans`."""

    def __init__(self, own: Backend, target: Target, options: Options) -> None:
        self._own, self._given = own, dict(target.plans)
        self._defaults = backend(parse_target(target.defaults_from), options) if target.defaults_from else own
        self._followed: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def candidates(self, node: Node) -> Iterator[Plan]:
        if self._given and (key := Fingerprint(node).digest) in self._given:
            self._followed.add(key)
            yield self._checked(node, key)
        yield from self._defaults.candidates(node)

    @property
    def notes(self) -> list[str]:
        if len(self._followed) == len(self._given):
            return []
        return [
            f"{len(self._followed)} of the {len(self._given)} tuned plans were followed: the others are for "
            "kernels of other graphs, sizes, options or releases"
        ]

    def _checked(self, node: Node, key: str) -> Plan:
        try:
            plan = parse_plan(self._given[key])
            self._own.check_plan(replace(node, plan=plan))
        except (ReadError, UsageError) as error:
            reason = error.reason if isinstance(error, ReadError) else error
            raise UsageError(
                f"the given plan for kernel {key} is damaged, or is for another device: {reason}\n"
                "  try: tune again, for this target"
            ) from None
        return plan
