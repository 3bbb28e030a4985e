"""Runs a pass: its rules under MLIR's greedy driver, then clean-up and verification."""

import sys
import types
from collections.abc import Callable
from typing import Any

from iree.compiler import ir, rewrite

from .._base.report import Rewrite
from . import torch_ir
from .rewrite import Builder, Pass, Rule
from .step import Decline

# IREE 3.14's bindings search the disk for this module each time they meet a torch operation, and there is
# none.
sys.modules.setdefault("iree.compiler.dialects.torch", types.ModuleType("torch"))


def run_pass(step: Pass, module: ir.Module) -> list[Rewrite]:
    """Returns the rewrites that it made or declined."""
    if step.check is not None:
        step.check(module)
    entries = []
    for function in torch_ir.functions(module) if step.rules else ():
        entries += _apply_rules(step, function)
        _remove_dead_operations(function)
    module.operation.verify()
    return entries


def _apply_rules(step: Pass, function: ir.Operation) -> list[Rewrite]:
    name = torch_ir.function_name(function)
    applied: list[Rewrite] = []
    declined: dict[tuple[str, ir.Operation], Rewrite] = {}
    # An exception must not unwind through MLIR's driver.
    failures: list[Exception] = []

    def pattern(rule: Rule) -> Callable[[Any, Any], bool]:
        def unmatched(view: Any, rewriter: Any) -> bool:
            op = view.operation
            if failures or not torch_ir.use_count(op.result):
                return True
            try:
                with rewriter.ip, op.location:
                    outcome = rule.function(op, Builder())
            except Exception as error:
                failures.append(error)
                return True
            if outcome is None:
                return True
            entry = step.name, name, rule.function.__name__.strip("_"), torch_ir.source_op(op).location
            if isinstance(outcome, Decline):
                declined[entry[2], op] = Rewrite(*entry, outcome.reason)
                return True
            declined.pop((entry[2], op), None)
            applied.append(Rewrite(*entry))
            rewriter.replace_op(op, [outcome])
            return False

        return unmatched

    patterns = rewrite.RewritePatternSet()
    for rule in step.rules:
        for root in rule.roots:
            patterns.add(f"torch.{root}", pattern(rule))
    config = rewrite.GreedyRewriteConfig()
    # torch-mlir's folders know nothing of the symbolic shapes that operations carry here.
    config.enable_folding = config.enable_constant_cse = False
    config.use_top_down_traversal = True
    rewrite.apply_patterns_and_fold_greedily(function, patterns.freeze(), config)
    if failures:
        raise failures[0]
    return [*applied, *declined.values()]


def _remove_dead_operations(function: ir.Operation) -> None:
    for op in reversed(torch_ir.body(function)):
        results = op.results
        if len(results) and not any(torch_ir.use_count(result) for result in results):
            op.erase()
