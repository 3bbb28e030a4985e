"""`compile_step`, and the step that it returns."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from ... import _stages
from ..._base.errors import DeviceError, UsageError
from ..._base.files import PathLike
from ..._base.report import Report
from ..._base.signature import Signature
from ..._graph.exclusive import tracing_alone
from ..._runtime.module import Module, device_for
from ..._runtime.training.checkpoint import as_path
from ..._runtime.training.progress import Progress
from ..._runtime.training.recipe import PENDING_BATCHES
from ..._runtime.training.step import Step, with_progress
from ..._sources.step.graphs import Settings, capture_step
from ..._sources.step.update import Clipping
from .link import Link
from .memory import return_unused_memory
from .peers import Peers, group_of


class LiveStep(Step):
    """A step whose state is also that of a PyTorch model and optimiser."""

    def __init__(
        self,
        module: Module,
        progress: Progress,
        optimizer: torch.optim.Optimizer,
        link: Link,
        peers: Peers | None,
    ) -> None:
        super().__init__(module, progress)
        self._optimizer = optimizer
        self._link, self._peers = link, peers
        link.attach(module._session)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._optimizer.param_groups

    @contextlib.contextmanager
    def _current(self) -> Iterator[None]:
        with super()._current():
            self._link.take_changes()
            yield

    def _run(self, args: Any, kwargs: Any) -> Any:
        self._link.check_unchanged()
        results = super()._run(args, kwargs)
        self._link.mark_written()
        # Schedulers warn unless the optimiser has stepped before they do.
        self._optimizer._opt_called = True  # type: ignore[attr-defined]
        return results

    def _exchange(self) -> None:
        if self._peers is not None:
            self._peers.exchange(self._session, self._recipe)

    def save_checkpoint(self, path: PathLike, extra: Any = None, *, frozen: bool = True) -> None:
        with self._current():
            if self._peers is not None and self._session.read_one(PENDING_BATCHES):
                raise UsageError(
                    "each process holds gradients of its own until the next update\n"
                    "  try: save after an update, or after step.flush() in every process"
                )
            super().save_checkpoint(path, extra, frozen=frozen)

    def _updated(self) -> None:
        self._link.publish_optimizer()

    def _overwrite(self, values: Mapping[str, Any], param_groups: Any = None) -> None:
        super()._overwrite(values, param_groups)
        self._link.attach(self._session)
        self._link.mark_written()


class StepWithoutDevice(Step):
    """Compiled for a device that this machine lacks. It can be saved and inspected; all else raises."""

    def __init__(self, compiled: _stages.Compiled, progress: Progress, error: DeviceError) -> None:
        self._compiled = _stages.Compiled(with_progress(compiled._program, progress), compiled._weights)
        self._recipe, self._groups, self.batches = progress.recipe, progress.param_groups, 0
        self._error = error

    @property
    def _module(self) -> Module:  # type: ignore[override]
        raise DeviceError(f"{self._error}\n  try: save the step, and call load_step where the device is")

    @property
    def signature(self) -> Signature:
        return self._compiled._program.manifest.entry_points["main"]

    @property
    def report(self) -> Report:
        return self._compiled.report

    def save(self, path: PathLike) -> None:
        self._compiled.save(as_path(path))


def compile_step(
    model: nn.Module,
    loss_fn: Callable[..., Any],
    optimizer: torch.optim.Optimizer,
    batch: Any,
    *,
    target: str = "cpu",
    max_grad_norm: float | None = None,
    max_grad_value: float | None = None,
    accumulate: int = 1,
    autocast: torch.dtype | None = None,
    scaler: torch.amp.GradScaler | None = None,
    dynamic_shapes: Any = None,
    distributed: Any = None,
    device: str | None = None,
    threads: int | None = None,
    seed: int | None = None,
    cache: bool = True,
    iree_flags: Sequence[str] = (),
    **options: Any,
) -> Step:
    """Compiles `loss_fn(model, *batch)`, its backward pass and the optimiser's update into one module.

    The model and the optimiser follow the step, and the step follows changes to them.
    `max_grad_norm` and `max_grad_value` clip, as `clip_grad_norm_` and `clip_grad_value_` do.
    `accumulate` is the number of calls whose mean gradient makes one update.
    `autocast` is torch.bfloat16 or torch.float16; the latter scales the loss, as `scaler` says if given.
    `dynamic_shapes` is as for `torch.export.export`; by default, the batch's first dimension may vary.
    `distributed`, True or a process group, averages the gradients of its processes. A model in
    DistributedDataParallel implies it.
    The rest is as for `compile`.
    """
    _stages.resolve_options(options)
    _stages.refuse_precision_in_training(options)
    model, group = group_of(getattr(model, "_orig_mod", model), distributed)
    model = _plain_model(model)
    target, device = _stages.place(target, device, model.parameters())
    if not callable(loss_fn):
        raise UsageError(f"loss_fn must be a function of (model, *batch), got {type(loss_fn).__name__}")
    if autocast is None and torch.is_autocast_enabled("cpu"):
        autocast = torch.get_autocast_dtype("cpu")
    if autocast not in (None, torch.bfloat16, torch.float16):
        raise UsageError(f"autocast must be torch.bfloat16 or torch.float16, got {autocast!r}")
    if type(accumulate) is not int or accumulate < 1:
        raise UsageError(f"accumulate must be a whole number from 1, got {accumulate!r}")
    clipping = Clipping(_limit("max_grad_norm", max_grad_norm), _limit("max_grad_value", max_grad_value))
    settings = Settings(
        clipping, accumulate, autocast, _scaler_state(scaler, autocast), dynamic_shapes, group is not None
    )

    with tracing_alone(), torch.autocast("cpu", enabled=False):
        captured = capture_step(model, loss_fn, optimizer, batch, settings)
    peers = None if group is None else Peers(group, captured)
    options |= _stages.tuned_for(options, device, threads)
    compiled = _stages.lower(captured.graphs, target, cache=cache, **options).compile(iree_flags=iree_flags)
    progress = Progress(captured.recipe, optimizer.param_groups)
    try:
        device_for(compiled._program.manifest, device, threads)
    except DeviceError as error:
        if device is not None or peers is not None:
            raise
        return StepWithoutDevice(compiled, progress, error)
    module = compiled.load(device=device, threads=threads, seed=seed)
    link = Link(optimizer, captured.recipe, captured.inventory, captured.written)
    step = LiveStep(module, progress, optimizer, link, peers)
    if peers is not None:
        with step._current():
            peers.start_alike(module._session)
            step._overwrite({})
    del captured, compiled
    return_unused_memory()
    return step


def _plain_model(model: Any) -> nn.Module:
    model = getattr(model, "_orig_mod", model)  # What torch.compile wraps.
    if not isinstance(model, nn.Module):
        raise UsageError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    for module in model.modules():
        if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel | nn.SyncBatchNorm):
            raise UsageError(
                f"a compiled step would skip what the {type(module).__name__} in the model exchanges\n"
                '  try: torch.compile(model, backend="fxkiln"), with an ordinary training loop'
            )
    return model


def _limit(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, int | float) and 0 < value <= math.inf):
        raise UsageError(f"{name} must be a positive number, got {value!r}")
    return None if value is None else float(value)


def _scaler_state(scaler: Any, autocast: torch.dtype | None) -> dict[str, Any]:
    if scaler is None:
        scaler = torch.amp.GradScaler("cpu", enabled=autocast == torch.float16)
    if not isinstance(scaler, torch.amp.GradScaler):
        raise UsageError(f"scaler must be a torch.amp.GradScaler, got {type(scaler).__name__}")
    return scaler.state_dict()
