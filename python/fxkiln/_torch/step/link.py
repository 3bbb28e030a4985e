"""Keeps a PyTorch model and optimiser equal to a step's state, whichever side changes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._base.errors import UsageError
from ..._runtime.session import Session
from ..._runtime.training import state_dicts
from ..._runtime.training.recipe import UPDATE_COUNTS, Recipe, slot_name
from ..._runtime.weights import checked, in_memory
from ..._sources.step.tensors import Held, Inventory, tensor_attributes
from .homes import Copied, Home, home_for


class Link:
    def __init__(
        self, optimizer: torch.optim.Optimizer, recipe: Recipe, inventory: Inventory, written: set[str]
    ) -> None:
        self._optimizer = optimizer
        self._recipe = recipe
        self._held = {held.name: held for held in inventory.held}
        self._written = written
        self._modes = [(module, module.training) for module in inventory.modules]
        # Real numbers are settings, such as a dropout rate. Whole ones are as often the user's counters.
        self._settings = [
            (module, key, value)
            for module in inventory.modules
            for key, value in vars(module).items()
            if type(value) is float and not math.isnan(value)
        ]
        by_id = {id(held.tensor): held for held in inventory.held}
        for module in inventory.modules:
            for key, tensor in tensor_attributes(module).items():
                if id(tensor) in by_id:
                    by_id[id(tensor)].places.append((vars(module), key))
        self._members = [[(p, p.requires_grad) for p in group["params"]] for group in optimizer.param_groups]
        self._session: Session
        self._device: Any = None
        self._homes: dict[str, Home] = {}
        # For each parameter that the optimiser keeps tensors for, their homes; none before its first update.
        self._slots: dict[str, dict[str, Home]] = {}

    def attach(self, session: Session) -> None:
        """Takes the module's state as the truth. After a fork, it has moved to new memory."""
        self._session, self._device = session, session.device
        for held in self._held.values():
            self._adopt(held)
        self._slots = {}
        self.publish_optimizer()

    def _adopt(self, held: Held) -> None:
        if held.registered or held.name in self._written:
            self._homes[held.name] = home_for(self._session, held.tensor, held.name)
        else:
            self._homes[held.name] = Copied(self._session, held.name)
        self._homes[held.name].adopt(held.tensor)

    def check_unchanged(self) -> None:
        """Raises if eager would now run other code than was traced."""
        for module, training in self._modes:
            if module.training != training:
                mode = "train" if training else "eval"
                raise UsageError(
                    f"the step was compiled with a {type(module).__name__} in {mode} mode, which it has "
                    f"left\n  try: call {mode}() on it before the step"
                )
        for module, key, value in self._settings:
            if (now := getattr(module, key, None)) != value:
                raise UsageError(
                    f"the step was compiled with {type(module).__name__}.{key} = {value}, which is now {now}"
                    "\n  try: call compile_step again, or hold a value that changes in a buffer"
                )
        groups = self._optimizer.param_groups
        if len(groups) != len(self._members) or not all(
            len(group["params"]) == len(members)
            and all(
                p is q and p.requires_grad == flag
                for p, (q, flag) in zip(group["params"], members, strict=True)
            )
            for group, members in zip(groups, self._members, strict=True)
        ):
            raise UsageError(
                "parameters were added, frozen or unfrozen since the step was compiled: "
                "call compile_step again"
            )

    def take_changes(self) -> None:
        """Copies to the module whatever PyTorch has replaced or may have written to."""
        session = self._session
        if session.device is not self._device:
            self.attach(session)
        for held in self._held.values():
            self._follow_replacement(held)
        loose = [held for name, held in self._held.items() if not self._homes[name].holds(held.tensor)]
        types = session.state_types
        self._write(
            {held.name: in_memory(checked(held.tensor, held.name, types[held.name])) for held in loose}
        )
        for held in loose:
            self._adopt(held)
        entries = {
            name: self._optimizer.state.get(self._held[name].tensor, {}) for name in self._recipe.trained
        }
        if not all(self._holds_entry(entries[name], homes) for name, homes in self._slots.items()):
            self._write(state_dicts.from_entries(self._recipe, types, entries))
            self._slots = {}
            self.publish_optimizer()
        elif session.device.is_host:
            # An eager step writes the counts where they are, and may leave some parameters out.
            state_dicts.check_counts(self._recipe, session.view_one(UPDATE_COUNTS).tolist())

    def _write(self, values: Mapping[str, np.ndarray]) -> None:
        # A value may be a view of the state that is about to be overwritten.
        copied = {name: np.array(value) if value.flags.writeable else value for name, value in values.items()}
        self._session.write_state(copied)

    def _follow_replacement(self, held: Held) -> None:
        for place, key in held.places:
            if (now := place.get(key)) is not held.tensor:
                is_tied = any(other.get(name) is not now for other, name in held.places)
                if is_tied or not isinstance(now, Tensor) or held.name in self._recipe.trained:
                    raise UsageError(
                        f"{held.name} was replaced since the step was compiled: call compile_step again"
                    )
                held.tensor = now

    @staticmethod
    def _holds_entry(entry: Mapping[str, Any], homes: Mapping[str, Home]) -> bool:
        if not homes:
            return all(value is None for value in entry.values())
        return all(home.holds(entry.get(key)) for key, home in homes.items())

    def publish_optimizer(self, afresh: bool = False) -> None:
        """Gives the optimiser its tensors for each parameter that has had an update, as eager does."""
        session, recipe = self._session, self._recipe
        keeps_none = not any(recipe.slots(cohort.group) for cohort in recipe.cohorts)
        if keeps_none or (not afresh and self._slots and all(self._slots.values())):
            return
        counts = session.read_one(UPDATE_COUNTS)
        members = [(name, recipe.slots(cohort.group)) for cohort in recipe.cohorts for name in cohort.members]
        for index, (name, slots) in enumerate(members):
            parameter = self._held[name].tensor
            if not slots or (counts[index] and self._slots.get(name)):
                continue
            self._slots[name] = homes = {}
            if not counts[index]:
                self._optimizer.state.pop(parameter, None)
                continue
            entry = self._optimizer.state[parameter]
            if recipe.optimizer == "Adam":
                step = entry["step"] = torch.zeros((), dtype=torch.float32)
                homes["step"] = home_for(session, step, UPDATE_COUNTS, index)
            for slot in slots:
                entry[slot] = torch.empty(parameter.shape, dtype=parameter.dtype, device=parameter.device)
                homes[slot] = home_for(session, entry[slot], slot_name(slot, name))
            for key, home in homes.items():
                home.adopt(entry[key])

    def mark_written(self) -> None:
        """Lets autograd notice that tensors which it saved have changed."""
        torch.autograd.graph.increment_version([self._held[name].tensor for name in self._written])
