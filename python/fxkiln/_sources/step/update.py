"""The optimiser's arithmetic. Every coefficient is data, so a schedule needs no new code.

Each parameter's update is elementwise and reads only scalars besides its own tensors, which lets it
become the epilogue of the kernel that computes the gradient.
"""

import functools
import math
import operator
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..._runtime.training.recipe import (
    FINITE_STREAK,
    GRADIENT_NORM,
    HYPERPARAMETERS,
    LOSS_SCALE,
    ROWS,
    UPDATE_COUNTS,
    Recipe,
    slot_name,
)
from .writer import Writer

_CLIPPING_EPSILON = 1e-6  # As in torch.nn.utils.clip_grad_norm_.


@dataclass(frozen=True)
class Clipping:
    norm: float | None = None
    value: float | None = None


class Update:
    """Create it before the backward pass: a kernel can absorb only what needs nothing made after it."""

    def __init__(self, writer: Writer, recipe: Recipe, clipping: Clipping) -> None:
        self._writer = writer
        self._recipe = recipe
        self._clipping = clipping
        self._cohort_of = {
            name: number for number, cohort in enumerate(recipe.cohorts) for name in cohort.members
        }
        self._finite: Any = None
        self._coefficient = functools.cache(self._select)
        writer.doing = "optimiser coefficients"
        table, counts = writer.read(HYPERPARAMETERS), writer.read(UPDATE_COUNTS)
        self._rows = rows = {name: table[row] for row, name in enumerate(ROWS[recipe.optimizer])}
        firsts = [recipe.trained.index(cohort.members[0]) for cohort in recipe.cohorts]
        done = torch.stack([counts[first] for first in firsts])
        if recipe.optimizer == "SGD":
            # The first gradient becomes the momentum undamped.
            rows["gain"] = torch.where(done == 0, 1.0, rows["gain"])
        else:
            rows["rate"] = rows["rate"] / -torch.expm1((done + 1) * rows["log_beta1"])
            rows["correction2"] = torch.rsqrt(-torch.expm1((done + 1) * rows["log_beta2"]))

    def _select(self, row: str, cohort: int) -> Any:
        return self._rows[row][cohort]

    @property
    def needs_every_gradient(self) -> bool:
        """Whether no parameter can be updated until the backward pass is over."""
        return self._clipping.norm is not None or self._recipe.scaling is not None

    def apply_all(self, gradients: Mapping[str, Any], factor: Any = None) -> None:
        """`factor` multiplies every gradient first."""
        writer = self._writer
        writer.doing = "gradient norm"
        if self._recipe.scaling is not None:
            inverse = writer.read(LOSS_SCALE).reciprocal()
            factor = inverse if factor is None else factor * inverse
        if self.needs_every_gradient:
            wide = [gradient.to(writer.wide_dtype(name)) for name, gradient in gradients.items()]
            norm = functools.reduce(operator.add, [(each * each).sum() for each in wide]).sqrt()
            norm = norm if factor is None else norm * factor
            writer.write(GRADIENT_NORM, norm)
            if self._recipe.scaling is not None:
                self._finite = norm < math.inf
                self._adjust_scale()
            if self._clipping.norm is not None and self._clipping.norm < math.inf:
                shrink = (self._clipping.norm / (norm + _CLIPPING_EPSILON)).clamp(max=1.0)
                factor = shrink if factor is None else factor * shrink
        for name, gradient in gradients.items():
            self.apply(name, gradient, factor)

    def _adjust_scale(self) -> None:
        writer, scaling = self._writer, self._recipe.scaling
        assert scaling is not None
        scale, streak = writer.read(LOSS_SCALE), writer.read(FINITE_STREAK) + 1
        due, grown = streak >= scaling.growth_interval, scale * scaling.growth_factor
        kept = torch.where(due & (grown < math.inf), grown, scale)
        writer.write(LOSS_SCALE, torch.where(self._finite, kept, scale * scaling.backoff_factor))
        writer.write(FINITE_STREAK, torch.where(self._finite & ~due, streak, 0))

    def apply(self, name: str, gradient: Any, factor: Any = None) -> None:
        self._writer.doing = f"update of {name}"
        cohort = self._cohort_of[name]
        switches = self._recipe.groups[self._recipe.cohorts[cohort].group].switches
        gradient = gradient.to(self._writer.wide_dtype(name))
        if factor is not None:
            gradient = gradient * factor
        if self._clipping.value is not None:
            gradient = gradient.clamp(-self._clipping.value, self._clipping.value)
        if "maximize" in switches:
            gradient = -gradient
        rule = self._sgd if self._recipe.optimizer == "SGD" else self._adam
        rule(name, gradient, switches, lambda row: self._coefficient(row, cohort))

    def _sgd(self, name: str, gradient: Any, switches: tuple[str, ...], of: Any) -> None:
        parameter = self._writer.read_wide(name)
        direction = gradient + of("decay") * parameter
        if "momentum" in switches:
            slot = slot_name("momentum_buffer", name)
            velocity = self._store(
                slot, of("momentum") * self._writer.read_wide(slot) + of("gain") * direction
            )
            direction = direction + of("momentum") * velocity if "nesterov" in switches else velocity
        self._store(name, parameter - of("rate") * direction)

    def _adam(self, name: str, gradient: Any, switches: tuple[str, ...], of: Any) -> None:
        read = self._writer.read_wide
        parameter = read(name)
        if "decoupled_weight_decay" in switches:
            parameter = parameter * of("decay")
        else:
            gradient = gradient + of("decay") * parameter
        first, second, largest = (slot_name(s, name) for s in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"))
        mean = self._store(first, read(first) + of("gain1") * (gradient - read(first)))
        square = self._store(second, of("beta2") * read(second) + of("gain2") * gradient * gradient)
        if "amsgrad" in switches:
            square = self._store(largest, torch.maximum(read(largest), square))
        self._store(name, parameter - of("rate") * mean / (square.sqrt() * of("correction2") + of("eps")))

    def _store(self, name: str, value: Any) -> Any:
        """Returns what is stored: in a skipped update, the old value, which nothing then uses."""
        if self._finite is not None:
            value = torch.where(self._finite, value, self._writer.read_wide(name))
        self._writer.write(name, value)
        return value

    def finish(self) -> None:
        self._writer.doing = "update counts"
        self._store(UPDATE_COUNTS, self._writer.read(UPDATE_COUNTS) + 1)
