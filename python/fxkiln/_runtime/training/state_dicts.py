"""A step's state to and from the dictionaries of a PyTorch model, optimiser and gradient scaler."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ..._base import dtypes
from ..._base.errors import LoadError
from ..._base.signature import TensorType
from ..tensors import to_torch
from ..weights import checked, in_memory
from .progress import settings_of
from .recipe import FINITE_STREAK, LOSS_SCALE, UPDATE_COUNTS, Recipe, slot_name

Reader = Callable[[str], np.ndarray]


def _exported(array: np.ndarray) -> Any:
    return to_torch(array) if sys.modules.get("torch") else array


def model_state(recipe: Recipe, read: Reader) -> dict[str, Any]:
    tensors = {name: _exported(read(name)) for name in set(recipe.model_keys.values())}
    return {key: tensors[name] for key, name in recipe.model_keys.items()}


def optimizer_state(recipe: Recipe, param_groups: Any, read: Reader) -> dict[str, Any]:
    counts = dict(zip(recipe.trained, read(UPDATE_COUNTS), strict=True))
    state, groups, first = {}, copy.deepcopy(settings_of(param_groups)), 0
    for number, group in enumerate(recipe.groups):
        groups[number]["params"] = list(range(first, first + len(group.members)))
        for position, name in enumerate(group.members, first):
            if counts.get(name) and recipe.slots(number):
                entry = {"step": np.array(counts[name])} if recipe.optimizer == "Adam" else {}
                entry |= {slot: read(slot_name(slot, name)) for slot in recipe.slots(number)}
                state[position] = {key: _exported(value) for key, value in entry.items()}
        first += len(group.members)
    return {"state": state, "param_groups": groups}


def scaler_state(recipe: Recipe, read: Reader) -> dict[str, Any]:
    if recipe.scaling is None:
        return {}
    changing = {"scale": float(read(LOSS_SCALE)), "_growth_tracker": int(read(FINITE_STREAK))}
    return changing | dataclasses.asdict(recipe.scaling)


def from_model_state(recipe: Recipe, types: Mapping[str, TensorType], given: Any) -> dict[str, np.ndarray]:
    """One name of a tied weight is enough, as a .safetensors file has only one."""
    if not isinstance(given, Mapping):
        raise LoadError(f"expected a state dict, got {type(given).__name__}")
    if unknown := [key for key in given if key not in recipe.model_keys]:
        raise LoadError(f"the model has no {dtypes.spell_names(unknown)}")
    values: dict[str, np.ndarray] = {}
    for key, value in given.items():
        name = recipe.model_keys[key]
        array = in_memory(checked(value, key, types[name]))
        if name in values and values[name].tobytes() != array.tobytes():
            raise LoadError(f"the model ties {key} to {name}, but the given values differ")
        values[name] = array
    if missing := sorted(set(recipe.model_keys.values()) - set(values)):
        raise LoadError(f"the state dict lacks {dtypes.spell_names(missing)}")
    return values


def entries_by_name(recipe: Recipe, given: Any) -> dict[str, Mapping[str, Any]]:
    """What an optimiser's state dict holds for each parameter."""
    try:
        positions, state = [group["params"] for group in given["param_groups"]], given["state"]
    except (KeyError, TypeError) as error:
        raise LoadError("expected an optimiser's state dict, with 'state' and 'param_groups'") from error
    theirs, ours = [len(group) for group in positions], [len(group.members) for group in recipe.groups]
    if theirs != ours:
        raise LoadError(f"the state dict has parameter groups of sizes {theirs}, and the step {ours}")
    return {
        name: state.get(position, {})
        for group, members in zip(recipe.groups, positions, strict=True)
        for name, position in zip(group.members, members, strict=True)
    }


def update_count(optimizer: str, entry: Mapping[str, Any]) -> float:
    """PyTorch's SGD keeps no count, and needs to know only whether there has been an update."""
    return float(entry.get("step", 0) if optimizer == "Adam" else entry.get("momentum_buffer") is not None)


def from_entries(
    recipe: Recipe, types: Mapping[str, TensorType], entries: Mapping[str, Mapping[str, Any]]
) -> dict[str, np.ndarray]:
    counts = [update_count(recipe.optimizer, entries[name]) for name in recipe.trained]
    check_counts(recipe, counts)
    values: dict[str, np.ndarray] = {UPDATE_COUNTS: np.array(counts, np.float32)}
    for cohort in recipe.cohorts:
        for name in cohort.members:
            entry = {key: value for key, value in entries[name].items() if value is not None}
            for slot in recipe.slots(cohort.group):
                kind = types[name]
                if entry and slot not in entry:
                    raise LoadError(f"the optimiser's state for {name} has no {slot}")
                values[slot_name(slot, name)] = (
                    in_memory(checked(entry[slot], f"{slot} of {name}", kind)) if entry else zeros(kind)
                )
    return values


def zeros(kind: TensorType) -> np.ndarray:
    """They take no memory."""
    return np.broadcast_to(np.zeros((), dtypes.NUMPY[kind.dtype]), dtypes.static_shape(kind))


def check_counts(recipe: Recipe, counts: Sequence[float]) -> None:
    remaining = iter(counts)
    for cohort in recipe.cohorts:
        own = [next(remaining) for _ in cohort.members]
        kinds = own if recipe.optimizer == "Adam" else [min(count, 1.0) for count in own]
        if kinds.count(kinds[0]) != len(kinds):
            other = next(index for index, kind in enumerate(kinds) if kind != kinds[0])
            raise LoadError(
                f"{cohort.members[0]} and {cohort.members[other]} have had different numbers of updates, "
                "which they had not when the step was compiled\n"
                "  try: load this state into the PyTorch optimiser, and then call compile_step"
            )
