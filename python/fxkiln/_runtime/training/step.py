"""A loaded training step, and `load_step`."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from ..._base import dtypes
from ..._base.errors import LoadError, UsageError
from ..._base.files import PathLike
from ..._base.report import Report
from ..._base.signature import Signature, TensorType
from .. import archive
from ..module import Module, load
from ..program import CompiledProgram
from ..session import Session
from ..tensors import as_bytes
from . import checkpoint, state_dicts
from .progress import Progress, settings_of
from .recipe import GRADIENT_NORM, HYPERPARAMETERS, PENDING_BATCHES, UPDATE_COUNTS, Recipe

_ATTACHMENT = "training"


def with_progress(program: CompiledProgram, progress: Progress) -> CompiledProgram:
    attachments = {**program.manifest.attachments, _ATTACHMENT: progress.encode()}
    return dataclasses.replace(
        program, manifest=dataclasses.replace(program.manifest, attachments=attachments)
    )


class Step:
    """Call it with a batch: it returns what the loss function did, and updates its state in place.

    `param_groups` holds the optimiser's settings as PyTorch names them, and every call reads it.
    `batches` counts the calls. State dicts hold torch tensors if torch is imported, or else NumPy arrays.
    """

    def __init__(self, module: Module, progress: Progress) -> None:
        self._module = module
        self._recipe: Recipe = progress.recipe
        self._groups = progress.param_groups
        self._written_table = b""
        self.batches = progress.batches

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._groups

    @property
    def signature(self) -> Signature:
        return self._module.signature

    @property
    def report(self) -> Report:
        return self._module.report

    @property
    def device(self) -> str:
        return self._module.device

    @property
    def _session(self) -> Session:
        return self._module._session

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        """Inside, the module's state is the run's, and no other thread changes it."""
        with self._session.lock:
            self._session.prepare()
            yield

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with self._current():
            self._write_hyperparameters()
            results = self._run(args, kwargs)
            self.batches += 1
            if not self._recipe.updates_apart:
                self._updated()
            elif self._session.read_one(PENDING_BATCHES) >= self._recipe.accumulate:
                self.flush()
            return results

    def _run(self, args: Any, kwargs: Any) -> Any:
        return self._module(*args, **kwargs)

    def flush(self) -> None:
        """Updates from the mean gradient of the batches accumulated so far, if there are any."""
        with self._current():
            if self._recipe.updates_apart and self._session.read_one(PENDING_BATCHES):
                self._write_hyperparameters()
                self._exchange()
                self._module["update"]()
                self._updated()

    def _exchange(self) -> None:
        """Called between the backward pass and an update that is apart from it."""

    def _updated(self) -> None:
        """Called after the parameters or the optimiser's state have been written."""

    def _write_hyperparameters(self) -> None:
        dtype = dtypes.NUMPY[self._session.state_types[HYPERPARAMETERS].dtype]
        table = self._recipe.hyperparameters(self.param_groups).astype(dtype)
        if table.tobytes() != self._written_table:
            self._session.write_state({HYPERPARAMETERS: table})
            self._written_table = table.tobytes()

    @property
    def grad_norm(self) -> float:
        """The 2-norm of the last update's gradients, before clipping."""
        with self._current():
            if GRADIENT_NORM not in self._session.state_types:
                raise UsageError("the norm is computed only for max_grad_norm, which may be math.inf")
            return float(self._session.read_one(GRADIENT_NORM))

    def state_dict(self) -> dict[str, Any]:
        """A copy of the model's state, for `Module.load_state_dict`."""
        with self._current():
            return state_dicts.model_state(self._recipe, self._session.read_one)

    def optimizer_state_dict(self) -> dict[str, Any]:
        """A copy of the optimiser's state, for `Optimizer.load_state_dict`."""
        with self._current():
            return state_dicts.optimizer_state(self._recipe, self.param_groups, self._session.read_one)

    def scaler_state_dict(self) -> dict[str, Any]:
        """For `GradScaler.load_state_dict`; empty without loss scaling."""
        with self._current():
            return state_dicts.scaler_state(self._recipe, self._session.read_one)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._current():
            self._overwrite(state_dicts.from_model_state(self._recipe, self._session.state_types, state))

    def load_optimizer_state_dict(self, state: Mapping[str, Any]) -> None:
        with self._current():
            entries = state_dicts.entries_by_name(self._recipe, state)
            values = state_dicts.from_entries(self._recipe, self._session.state_types, entries)
            self._overwrite(values, state["param_groups"])

    def _overwrite(self, values: Mapping[str, Any], param_groups: Any = None) -> None:
        """Changes nothing unless the settings fit. Values that are on file are read one at a time."""
        if param_groups is not None:
            self._recipe.hyperparameters(param_groups)
            for own, settings in zip(self.param_groups, settings_of(param_groups), strict=True):
                own.update(settings)
        for name, value in values.items():
            self._module.set_state({name: value})
        self._updated()

    def save_checkpoint(self, path: PathLike, extra: Any = None, *, frozen: bool = True) -> None:
        """Writes all of the state to one file, which is replaced whole or not at all.

        `extra` is plain data to keep with it, such as a scheduler's state dict.
        `frozen=False` leaves out the model's tensors that no step changes, and keeps only their checksums.
        """
        with self._current():
            left_out = {} if frozen else {name: self._checksum(name) for name in self._recipe.frozen}
            # Any number of processes can go on from it.
            recipe = dataclasses.replace(self._recipe, is_distributed=False)
            progress = Progress(recipe, self.param_groups, self.batches, extra, left_out)
            types = {name: kind for name, kind in self._lasting_state().items() if name not in left_out}
            checkpoint.write(checkpoint.as_path(path), progress, types, self._session.view_one)

    def _lasting_state(self) -> dict[str, TensorType]:
        """All but what each call writes before it reads it, or leaves at zero."""
        passing = {HYPERPARAMETERS, *(self._recipe.accumulators if self._recipe.accumulate == 1 else ())}
        return {name: kind for name, kind in self._session.state_types.items() if name not in passing}

    def _checksum(self, name: str) -> int:
        return archive.checksum([as_bytes(self._session.view_one(name))])

    def load_checkpoint(self, path: PathLike) -> Any:
        """Restores all of the state or, after an error, none. Returns the checkpoint's `extra`."""
        saved = checkpoint.read_checkpoint(path)
        recipe, progress = self._recipe, saved._progress
        with self._current():
            ours = self._lasting_state()
            left_out = progress.left_out.items()
            if others := [
                name for name, crc in left_out if not ours.pop(name, None) or self._checksum(name) != crc
            ]:
                raise LoadError(
                    f"{path} leaves out frozen tensors, and this step has other values for "
                    f"{dtypes.spell_names(others)}\n  try: start from the model that it was trained on"
                )
            theirs = {name: stored.type for name, stored in saved._tensors.items()}
            if differing := [name for name in ours | theirs if ours.get(name) != theirs.get(name)]:
                raise LoadError(
                    f"{path} is from another kind of step: {dtypes.spell_names(differing)} differ"
                )
            if (progress.recipe.optimizer, progress.recipe.groups) != (recipe.optimizer, recipe.groups):
                raise LoadError(f"{path} is from a step with another optimiser or other parameter groups")
            by_name = dict(zip(progress.recipe.trained, saved._read(UPDATE_COUNTS), strict=True))
            counts = [by_name.get(name, 0) for name in recipe.trained]
            state_dicts.check_counts(recipe, counts)
            self._overwrite(
                {**saved._tensors, UPDATE_COUNTS: np.array(counts, np.float32)}, progress.param_groups
            )
            self.batches = progress.batches
        return progress.extra

    def save(self, path: PathLike) -> None:
        """Writes the module for `load_step`, and beside it the state as it is now."""
        with self._current():
            self._write_hyperparameters()
            progress = Progress(self._recipe, self.param_groups, self.batches)
            self._session.program = with_progress(self._session.program, progress)
            self._module.save(checkpoint.as_path(path))

    def __reduce__(self) -> Any:
        raise UsageError("a step cannot be pickled or copied: save it, and load it where it is needed")

    def __repr__(self) -> str:
        return f"<fxkiln.Step of {self._recipe.optimizer} after {self.batches} batches>"


def load_step(
    path: PathLike, *, device: str | None = None, threads: int | None = None, seed: int | None = None
) -> Step:
    """Loads a saved step, which trains without PyTorch.

    Dropout goes on with the saved sequence, unless `seed` starts another. The rest is as for `load`.
    """
    module = load(path, device=device, threads=threads, seed=0 if seed is None else seed)
    session = module._session
    manifest = session.program.manifest
    if _ATTACHMENT not in manifest.attachments:
        raise LoadError(f"{path} is not a training step: load it with fxkiln.load")
    if seed is None:
        seeds = [name for name, weight in manifest.weights.items() if weight.role == "seed"]
        module.set_state({name: session.weights[name] for name in seeds})
    return Step(module, Progress.decode(manifest.attachments[_ATTACHMENT], str(path)))
