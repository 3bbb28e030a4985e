"""The processes that train one model together, through `torch.distributed`."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import distributed, nn

from ..._base import dtypes
from ..._base.errors import DeviceError, UsageError
from ..._runtime.session import Session
from ..._runtime.tensors import as_bytes
from ..._runtime.training.recipe import HYPERPARAMETERS, PENDING_BATCHES, Recipe
from ..._sources.step.graphs import Captured

# Tensors travel together up to this size, which bounds the memory that an exchange takes.
_BUCKET_BYTES = 25 << 20


def group_of(model: Any, wanted: Any) -> tuple[Any, Any]:
    """The model without any DistributedDataParallel around it, and the process group or None."""
    is_started = distributed.is_available() and distributed.is_initialized()
    if isinstance(model, nn.parallel.DistributedDataParallel):
        if wanted not in (None, True, model.process_group):
            raise UsageError("a DistributedDataParallel model has a process group: leave out `distributed`")
        if model._comm_hooks:
            raise UsageError("a compiled step would not run DistributedDataParallel's communication hooks")
        return model.module, model.process_group
    if wanted is None and is_started and distributed.get_world_size() > 1:
        warnings.warn(
            "this step trains alone, though torch.distributed has other processes: "
            "give distributed=True to average their gradients, or distributed=False",
            stacklevel=3,
        )
    if wanted is None or wanted is False:
        return model, None
    if not is_started:
        raise UsageError(
            "torch.distributed has no process group\n"
            "  try: start with torchrun, and call torch.distributed.init_process_group first"
        )
    if wanted is not True and not isinstance(wanted, distributed.ProcessGroup):
        raise UsageError(f"distributed must be True, False or a process group, got {type(wanted).__name__}")
    return model, distributed.group.WORLD if wanted is True else wanted


@contextlib.contextmanager
def _together() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise DeviceError(
            f"another process of the run has failed or cannot be reached: {str(error).splitlines()[0]}\n"
            "  try: start the run again from its checkpoint"
        ) from error


class Peers:
    def __init__(self, group: Any, captured: Captured) -> None:
        self._group = group
        self._device = "cuda" if distributed.get_backend(group) == "nccl" else "cpu"
        recipe, weights = captured.recipe, captured.graphs["main"].signature.weights
        self._buffers = sorted(captured.written.difference(recipe.trained))
        # Each process draws its own dropout.
        self._shared = sorted(w.name for w in weights if w.role != "seed" and w.name != HYPERPARAMETERS)
        own = recipe.trained, recipe.accumulate, sorted((w.name, dtypes.spell(w.type)) for w in weights)
        everyone = [None] * distributed.get_world_size(group)
        with _together():
            distributed.all_gather_object(everyone, own, group)
        if others := [rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]]:
            raise UsageError(
                f"the model, the optimiser or `accumulate` of rank {dtypes.spell_names(others)} "
                "differs from that of rank 0"
            )

    def start_alike(self, session: Session) -> None:
        """Gives every process the model and the optimiser's state of the first."""
        with _together():
            self._broadcast(session, [name for name in self._shared if name in session.state_types])

    def exchange(self, session: Session, recipe: Recipe) -> None:
        """Averages the gradients. Buffers follow the first process, as under DistributedDataParallel."""
        gradients = [name for name in recipe.accumulators if name != PENDING_BATCHES]
        try:
            with _together():
                for names in _buckets(session, gradients):
                    flat = np.concatenate([session.view_one(name).reshape(-1) for name in names])
                    total = (
                        torch.from_numpy(flat).to(self._device).div_(distributed.get_world_size(self._group))
                    )
                    distributed.all_reduce(total, group=self._group)
                    _scatter(session, names, total)
                self._broadcast(session, self._buffers)
        except BaseException:
            # Some are averaged and some are not. Without them, the state is that of the last update.
            for name in recipe.accumulators:
                session.write_state({name: np.zeros(dtypes.byte_count(session.state_types[name]), np.uint8)})
            raise

    def _broadcast(self, session: Session, wanted: Sequence[str]) -> None:
        for names in _buckets(session, wanted):
            flat = np.concatenate(
                [np.frombuffer(as_bytes(session.view_one(name)), np.uint8) for name in names]
            )
            tensor = torch.from_numpy(flat).to(self._device)
            distributed.broadcast(tensor, group=self._group, group_src=0)
            _scatter(session, names, tensor)


def _buckets(session: Session, names: Sequence[str]) -> Iterator[list[str]]:
    """Each is of one type."""
    types, bucket, size = session.state_types, list[str](), 0
    for name in sorted(names, key=lambda name: types[name].dtype):
        if bucket and (size >= _BUCKET_BYTES or types[name].dtype != types[bucket[0]].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(name)
        size += dtypes.byte_count(types[name])
    if bucket:
        yield bucket


def _scatter(session: Session, names: Sequence[str], flat: torch.Tensor) -> None:
    ends = np.cumsum([dtypes.byte_count(session.state_types[name]) for name in names])
    session.write_state(dict(zip(names, np.split(flat.cpu().numpy().view(np.uint8), ends[:-1]), strict=True)))
