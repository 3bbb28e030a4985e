"""Reads a `torch.optim` optimiser, or refuses it."""

import inspect
from collections.abc import Collection
from typing import Any, Literal

import torch
from torch.optim import SGD, Adam

from ..._base.errors import UsageError
from ..._runtime.training.recipe import Cohort, Group, switches_of
from ..._runtime.training.state_dicts import update_count
from .tensors import Inventory

_ELSEWHERE = '  try: torch.compile(model, backend="fxkiln"), which leaves the update to PyTorch'


def kind_of(optimizer: Any) -> Literal["SGD", "Adam"]:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise UsageError(f"optimizer must be a torch.optim optimiser, got {type(optimizer).__name__}")
    # PyTorch wraps the `step` of every class, subclasses included, to run hooks.
    step = inspect.unwrap(type(optimizer).step)
    if step not in (inspect.unwrap(SGD.step), inspect.unwrap(Adam.step)):
        raise UsageError(
            f"compile_step takes SGD, Adam and AdamW, not {type(optimizer).__name__}\n{_ELSEWHERE}"
        )
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if (
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or any(parameter._post_accumulate_grad_hooks for parameter in parameters)
    ):
        raise UsageError(f"a compiled step cannot run step hooks or post-accumulate hooks\n{_ELSEWHERE}")
    if len({id(parameter) for parameter in parameters}) != len(parameters):
        raise UsageError("the optimiser holds a parameter twice")
    return "SGD" if isinstance(optimizer, SGD) else "Adam"


def groups_of(optimizer: torch.optim.Optimizer, inventory: Inventory) -> tuple[Group, ...]:
    kind = kind_of(optimizer)
    return tuple(
        Group(tuple(inventory.of(parameter).name for parameter in group["params"]), switches_of(kind, group))
        for group in optimizer.param_groups
    )


def entries_of(optimizer: torch.optim.Optimizer, groups: tuple[Group, ...]) -> dict[str, Any]:
    """What the optimiser keeps for each parameter, by name."""
    return {
        name: optimizer.state.get(parameter, {})
        for group, settings in zip(groups, optimizer.param_groups, strict=True)
        for name, parameter in zip(group.members, settings["params"], strict=True)
    }


def cohorts_of(
    optimizer: torch.optim.Optimizer, groups: tuple[Group, ...], trained: Collection[str]
) -> tuple[Cohort, ...]:
    kind, entries = kind_of(optimizer), entries_of(optimizer, groups)
    members: dict[tuple[int, float], list[str]] = {}
    for number, group in enumerate(groups):
        for name in group.members:
            if name in trained:
                members.setdefault((number, update_count(kind, entries[name])), []).append(name)
    return tuple(Cohort(number, tuple(names)) for (number, _), names in members.items())
