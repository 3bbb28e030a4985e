"""What a step's module needs said about it: its optimiser, and what each part of its state is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ..._base.errors import UsageError

# Names of state. None can clash with a model's, which has no submodule that is called "fxkiln:".
HYPERPARAMETERS = "fxkiln:hyperparameters"
UPDATE_COUNTS = "fxkiln:update_counts"
PENDING_BATCHES = "fxkiln:pending_batches"
GRADIENT_NORM = "fxkiln:gradient_norm"
LOSS_SCALE = "fxkiln:loss_scale"
FINITE_STREAK = "fxkiln:finite_streak"

# The rows of the table of hyperparameters, which has a column for each cohort.
ROWS = {
    "SGD": ("rate", "decay", "momentum", "gain"),
    "Adam": ("rate", "decay", "gain1", "gain2", "beta2", "log_beta1", "log_beta2", "eps"),
}
_SWITCHES = {"SGD": ("maximize", "nesterov"), "Adam": ("maximize", "amsgrad", "decoupled_weight_decay")}
_LOG_OF_ZERO = -1e4


def slot_name(slot: str, parameter: str) -> str:
    return f"fxkiln:{slot}:{parameter}"


@dataclass(frozen=True)
class Group:
    """A parameter group: its members, and the options that are on, which shape the kernels."""

    members: tuple[str, ...]
    switches: tuple[str, ...]


@dataclass(frozen=True)
class Cohort:
    """Parameters of one group that have had equally many updates, and so share every coefficient."""

    group: int
    members: tuple[str, ...]


@dataclass(frozen=True)
class Scaling:
    growth_factor: float
    backoff_factor: float
    growth_interval: int


@dataclass(frozen=True)
class Recipe:
    optimizer: Literal["SGD", "Adam"]
    groups: tuple[Group, ...]
    cohorts: tuple[Cohort, ...]
    # Each key of the model's state dict, and the state that holds it. Tied weights share one.
    model_keys: dict[str, str]
    accumulate: int = 1
    scaling: Scaling | None = None
    # Whether processes exchange gradients before the update.
    is_distributed: bool = False
    # The model's tensors that no step changes.
    frozen: tuple[str, ...] = ()

    @property
    def updates_apart(self) -> bool:
        """Whether `main` only adds up gradients, for `update` to apply."""
        return self.accumulate > 1 or self.is_distributed

    @property
    def accumulators(self) -> list[str]:
        """The state that is zero after an update."""
        return [PENDING_BATCHES, *(slot_name("grad", name) for name in self.trained)] * self.updates_apart

    @property
    def trained(self) -> list[str]:
        """The parameters that get a gradient, in the order of their update counts."""
        return [name for cohort in self.cohorts for name in cohort.members]

    def slots(self, group: int) -> tuple[str, ...]:
        """PyTorch's names for the tensors that the optimiser keeps for each parameter of a group."""
        switches = self.groups[group].switches
        if self.optimizer == "SGD":
            return ("momentum_buffer",) if "momentum" in switches else ()
        return ("exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if "amsgrad" in switches else []))

    def hyperparameters(self, param_groups: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """The table for these settings. Raises UsageError if they need other kernels."""
        if len(param_groups) != len(self.groups):
            raise UsageError(
                f"the step was compiled for {len(self.groups)} parameter groups, and there are now "
                f"{len(param_groups)}: call compile_step again"
            )
        columns = []
        for number, (group, settings) in enumerate(zip(self.groups, param_groups, strict=True)):
            try:
                columns.append(_coefficients(self.optimizer, settings))
                changed = set(switches_of(self.optimizer, settings)).symmetric_difference(group.switches)
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                raise UsageError(
                    f"parameter group {number} does not hold settings for {self.optimizer}: {error!r}"
                ) from error
            if changed:
                raise UsageError(
                    f"parameter group {number} has turned {', '.join(sorted(changed))} on or off since the "
                    "step was compiled: call compile_step again"
                )
        return np.array([columns[cohort.group] for cohort in self.cohorts]).T


def switches_of(optimizer: str, settings: Mapping[str, Any]) -> tuple[str, ...]:
    names = (*_SWITCHES[optimizer], *(["momentum"] if optimizer == "SGD" else []))
    return tuple(name for name in names if settings.get(name))


def _coefficients(optimizer: str, settings: Mapping[str, Any]) -> list[float]:
    """Differences from 1 are taken here, in double precision."""
    rate, decay = float(settings["lr"]), float(settings["weight_decay"])
    if optimizer == "SGD":
        return [rate, decay, float(settings["momentum"]), 1 - float(settings["dampening"])]
    beta1, beta2 = map(float, settings["betas"])
    if settings.get("decoupled_weight_decay"):
        decay = 1 - rate * decay
    logs = [math.log(beta) if beta else _LOG_OF_ZERO for beta in (beta1, beta2)]
    return [rate, decay, 1 - beta1, 1 - beta2, beta2, *logs, float(settings["eps"])]
