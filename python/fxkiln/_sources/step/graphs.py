"""Joins the traced passes and the update into the entry points of a module."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from ..._base.dtypes import type_of
from ..._base.errors import CaptureError, ReadError, UsageError
from ..._base.progress import announce
from ..._decompose.build import build_graph
from ..._graph.graph import Graph
from ..._graph.specs import WeightSpec
from ..._runtime.training import recipe as names
from ..._runtime.training.recipe import Recipe, Scaling, slot_name
from ..._runtime.training.state_dicts import from_entries
from . import optimizers
from .batch import Batch, batch_dimensions, example_call
from .joint import Joint, trace_joint
from .tensors import Inventory
from .update import Clipping, Update
from .writer import Writer


@dataclass(frozen=True)
class Settings:
    clipping: Clipping = dataclasses.field(default_factory=Clipping)
    accumulate: int = 1
    autocast: torch.dtype | None = None
    # The state dict of a GradScaler, which is empty if there is no loss scaling.
    scaler: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    dynamic_shapes: Any = None
    is_distributed: bool = False


@dataclass(frozen=True)
class Captured:
    """`main` takes a batch. If there is an `update`, `main` only adds up gradients for it to apply."""

    graphs: dict[str, Graph]
    recipe: Recipe
    inventory: Inventory
    # The tensors of the inventory that a step changes.
    written: set[str]


def capture_step(
    model: nn.Module, loss_fn: Any, optimizer: torch.optim.Optimizer, batch: Any, settings: Settings
) -> Captured:
    announce("capture")
    kind, label = optimizers.kind_of(optimizer), f"the step of {type(model).__qualname__}"
    inventory = Inventory(model, optimizer)
    groups = optimizers.groups_of(optimizer, inventory)
    trainable = [
        inventory.of(p) for group in optimizer.param_groups for p in group["params"] if p.requires_grad
    ]
    if not trainable:
        raise UsageError("none of the optimiser's parameters requires a gradient")
    call = example_call(loss_fn, model, batch)
    declared = settings.dynamic_shapes
    sized = Batch(call, batch_dimensions(call) if declared is None else call.dynamic_dimensions(declared))
    joint = trace_joint(model, loss_fn, sized, inventory, trainable, settings.autocast, label)

    scaler = settings.scaler
    scaling = Scaling(*(scaler[field.name] for field in dataclasses.fields(Scaling))) if scaler else None
    cohorts = optimizers.cohorts_of(optimizer, groups, joint.gradients)
    written = {*(name for cohort in cohorts for name in cohort.members), *joint.written}
    frozen = tuple(held.name for held in inventory.held if held.name not in written)
    recipe = Recipe(
        kind, groups, cohorts, inventory.keys, settings.accumulate, scaling, settings.is_distributed, frozen
    )
    entries = _EntryPoints(recipe, settings, _initial_state(recipe, settings, optimizer, inventory), label)
    graphs = {"main": entries.main(joint, sized)}
    if recipe.updates_apart:
        graphs["update"] = entries.update()
    inventory.check_unshared(written)
    return Captured(graphs, recipe, inventory, written)


def _initial_state(
    recipe: Recipe, settings: Settings, optimizer: torch.optim.Optimizer, inventory: Inventory
) -> dict[str, Any]:
    state: dict[str, Any] = {held.name: held.tensor.detach() for held in inventory.held}
    types = {name: type_of(tensor) for name, tensor in state.items()}
    state |= from_entries(recipe, types, optimizers.entries_of(optimizer, recipe.groups))
    widest = torch.float64 if any(types[name].dtype == "f64" for name in recipe.trained) else torch.float32
    state[names.HYPERPARAMETERS] = torch.tensor(
        recipe.hyperparameters(optimizer.param_groups).tolist(), dtype=widest
    )
    if recipe.updates_apart:
        state[names.PENDING_BATCHES] = _zeros((), torch.int32)
        for name in recipe.trained:
            wide = torch.promote_types(state[name].dtype, torch.float32)
            state[slot_name("grad", name)] = _zeros(state[name].shape, wide)
    if settings.clipping.norm is not None or recipe.scaling is not None:
        state[names.GRADIENT_NORM] = _zeros((), torch.float32)
    if recipe.scaling is not None:
        state[names.LOSS_SCALE] = torch.tensor(settings.scaler["scale"], dtype=torch.float32)
        state[names.FINITE_STREAK] = torch.tensor(settings.scaler["_growth_tracker"], dtype=torch.int32)
    return state


def _zeros(shape: Any, dtype: torch.dtype) -> Tensor:
    """They take no memory."""
    return torch.zeros((), dtype=dtype).expand(shape)


class _EntryPoints:
    def __init__(self, recipe: Recipe, settings: Settings, state: Mapping[str, Any], label: str) -> None:
        self._recipe = recipe
        self._clipping = settings.clipping
        self._state = state
        self._types = {name: type_of(tensor) for name, tensor in state.items()}
        self._label = label

    def main(self, joint: Joint, batch: Batch) -> Graph:
        writer, recipe = Writer(joint.module, self._types, self._label), self._recipe
        tensors, copies = iter(joint.batch), {}
        for position, leaf in enumerate(batch.call.leaves):
            node = writer.graph.placeholder(f"input_{position}")
            if isinstance(leaf, Tensor):
                copies[next(tensors)] = node
        copies |= {node: writer.read(name).node for node, name in joint.state.items()}
        seed = writer.call(torch.full, (), 1 / recipe.accumulate, dtype=torch.float32)
        copies[joint.seed] = (seed if recipe.scaling is None else seed * writer.read(names.LOSS_SCALE)).node
        update = None if recipe.updates_apart else Update(writer, recipe, self._clipping)

        # A gradient is used as soon as it exists, so that neither it nor what it is made from is kept.
        uses: dict[fx.Node, list[str]] = {}
        if update is None or not (update.needs_every_gradient or joint.written & joint.gradients.keys()):
            for name, node in joint.gradients.items():
                uses.setdefault(node, []).append(name)
        for node in joint.module.graph.nodes:
            if node.op not in ("placeholder", "output"):
                copies[node] = writer.graph.node_copy(node, copies.__getitem__)
                copies[node].meta = {"fxkiln": node.meta["fxkiln"]}
            for name in uses.get(node, ()):
                (self._accumulate(writer) if update is None else update.apply)(
                    name, writer.proxy(copies[node])
                )
        if update is None:
            writer.write(names.PENDING_BATCHES, writer.read(names.PENDING_BATCHES) + 1)
        else:
            if not uses:
                update.apply_all({name: writer.proxy(copies[node]) for name, node in joint.gradients.items()})
            update.finish()
        return self._build(
            writer,
            fx.map_arg(joint.results, copies.__getitem__),
            batch.specs(),
            symbols=batch.sizes.symbols(),
            constraints=batch.sizes.constraints(),
            input_tree=batch.call.tree,
            output_tree=joint.result_tree,
        )

    @staticmethod
    def _accumulate(writer: Writer) -> Any:
        def add(name: str, gradient: Any) -> None:
            writer.doing, slot = f"accumulation for {name}", slot_name("grad", name)
            writer.write(slot, writer.read(slot) + gradient)

        return add

    def update(self) -> Graph:
        writer, recipe = Writer(None, self._types, self._label), self._recipe
        update = Update(writer, recipe, self._clipping)
        totals = {name: writer.read(slot_name("grad", name)) for name in recipe.trained}
        update.apply_all(totals, recipe.accumulate / writer.read(names.PENDING_BATCHES).float())
        update.finish()
        for name in recipe.accumulators:
            writer.write(name, torch.zeros_like(writer.read(name)))
        return self._build(writer, [], [])

    def _build(self, writer: Writer, results: Any, inputs: Any, **options: Any) -> Graph:
        # Writing a tensor to itself costs nothing, and makes it state, which can be changed between steps.
        for name in self._state:
            if name not in writer.written:
                writer.write(name, writer.read(name))
        aliases: dict[str, list[str]] = {}
        for key, name in self._recipe.model_keys.items():
            aliases.setdefault(name, []).extend([key] * (key != name))
        weights = [WeightSpec(name, kind, tuple(aliases.get(name, ()))) for name, kind in self._types.items()]
        try:
            return build_graph(
                writer.finish(results),
                inputs,
                weights=weights,
                values=self._state,
                source=self._label,
                **options,
            )
        except ReadError as error:
            raise CaptureError(str(error)) from error
