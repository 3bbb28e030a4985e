"""The stages between a graph and a loaded module. Each leaves its predecessor unchanged."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ._base import dtypes, machine
from ._base.errors import DeviceError, Error, UsageError
from ._base.files import PathLike
from ._base.progress import announce
from ._base.report import Report
from ._base.signature import TensorType
from ._compiler import driver
from ._graph.exclusive import tracing_alone
from ._graph.ranges import samples
from ._runtime import discovery, saving
from ._runtime import weights as weight_files
from ._runtime.module import Module, device_for
from ._runtime.program import CompiledProgram, Manifest, Requirements
from ._runtime.session import Session
from ._runtime.tensors import is_torch
from ._runtime.weights import Weights, WeightSet
from ._tuning import request
from .pipelines import Options, Target, parse_target
from .pipelines.gpu import without_matrices

if TYPE_CHECKING:
    from ._graph.graph import Graph


class Lowered:
    """A graph after fxkiln's passes: generated kernels, and the program that launches them."""

    def __init__(
        self,
        bytecode: bytes,
        target: Target,
        manifest: Manifest,
        weights: WeightSet,
        cache: bool,
        fallback: "Callable[[], Lowered] | None" = None,
    ) -> None:
        self._bytecode = bytecode
        self._target = target
        self._manifest = manifest
        self._weights = weights
        self._cache = cache
        self._fallback = fallback

    @functools.cached_property
    def mlir(self) -> str:
        return driver.text(self._bytecode)

    @property
    def report(self) -> Report:
        """What was fused, what was declined and why, and every kernel launch."""
        return self._manifest.report

    def compile(self, *, iree_flags: Sequence[str] = ()) -> "Compiled":
        """Generates machine code. This needs no device."""
        if isinstance(iree_flags, str):
            raise UsageError("iree_flags must be a sequence of flags, not one string")
        needs = self._manifest.requirements
        needs = dataclasses.replace(needs, features=(*needs.features, *_features_enabled_by(iree_flags)))
        code = driver.generate(self._bytecode, self._target, iree_flags, cached=self._cache)
        other, manifest = self._fallback, dataclasses.replace(self._manifest, requirements=needs)
        fallback = other and functools.cache(lambda: other().compile(iree_flags=iree_flags)._program)
        return Compiled(CompiledProgram(code, manifest, fallback), self._weights)


def _features_enabled_by(iree_flags: Sequence[str]) -> list[str]:
    """The module records what it needs of a device, so no flag may change the target behind its back."""
    features = []
    for flag in iree_flags:
        name, _, value = flag.lstrip("-").partition("=")
        if re.fullmatch(r"iree-(llvmcpu-target-cpu|(cuda|vulkan)-target|hal-target-(device|backends))", name):
            raise UsageError(f"{flag} would change the target: name it with target= instead")
        if name == "iree-llvmcpu-target-cpu-features":
            enabled = [feature[1:] for feature in value.split(",") if feature.startswith("+")]
            features += machine.present_features() if value == "host" else enabled
    return features


class Compiled:
    """A finished module that is not on a device yet. It reads the graph's weights when saved or loaded."""

    def __init__(self, program: CompiledProgram, weights: WeightSet) -> None:
        self._program = program
        self._weights = weights

    @property
    def report(self) -> Report:
        return self._program.manifest.report

    def save(self, path: PathLike) -> None:
        """Writes the module to `path`, and the weights that have values to an .irpa file beside it."""
        saving.save(Path(path), self._program, self._weights)

    def load(
        self,
        *,
        device: str | None = None,
        weights: Weights | None = None,
        threads: int | None = None,
        seed: int | None = None,
    ) -> Module:
        """Takes the options of `fxkiln.load`."""
        return self._start(device, weights, threads, seed, allow_missing=False)

    def _start(
        self,
        device: str | None,
        weights: Weights | None,
        threads: int | None,
        seed: int | None,
        allow_missing: bool,
    ) -> Module:
        opened = device_for(self._program.manifest, device, threads)
        chosen = self._weights
        if weights is not None:
            chosen = WeightSet.from_checkpoint(chosen.declared, weights, chosen.names).merged_with(chosen)
        if not allow_missing:
            weight_files.require(chosen.missing)
        return Module(Session(self._program, opened, chosen.on_file(), seed), prefer_torch=True)


def resolve_target(name: str) -> Target:
    """A bare `cuda` or `vulkan` means the device present, if there is one that fxkiln has a profile for."""
    if not isinstance(name, str):
        raise UsageError(f"target must be a name such as 'cpu' or 'cuda:sm_80', got {type(name).__name__}")
    if name in ("cuda", "vulkan"):
        try:
            return parse_target(discovery.devices(name)[0].target)
        except (DeviceError, UsageError):
            pass
    return parse_target(name)


def place(target: str, device: str | None, values: Iterable[Any]) -> tuple[str, str | None]:
    """The default device is the GPU that torch tensors among `values` are on. A bare target is its own."""
    resolve_target(target)
    if device is None and target.startswith("cuda"):
        device = next((str(value.device) for value in values if is_torch(value) and value.is_cuda), None)
    if device is not None and target in ("cuda", "vulkan"):
        with contextlib.suppress(DeviceError, UsageError):  # Loading says what is wrong with the device.
            best, *others = discovery.devices(target)
            for present in (each for each in others if each.name == device and each.target != best.target):
                target = parse_target(present.target).name
    return target, device


def resolve_options(options: Mapping[str, Any]) -> Options:
    defaults = {field.name: field.default for field in dataclasses.fields(Options)}
    request.check(**{name: options[name] for name in request.OPTIONS if name in options})
    values = {name: value for name, value in options.items() if name not in request.OPTIONS}
    for name, value in values.items():
        if name not in defaults:
            raise UsageError(
                f"unknown option {name!r}; the options are {', '.join([*defaults, *request.OPTIONS])}"
            )
        if isinstance(defaults[name], tuple):
            values[name] = (value,) if isinstance(value, str) else tuple(value)
    return Options(**values)


def refuse_precision_in_training(options: Mapping[str, Any]) -> None:
    if options.get("precision") is not None:
        raise UsageError(
            "precision is for inference, and this graph is being trained\n"
            "  try: autocast for training in bf16, or torch.no_grad() if no gradient is wanted"
        )


def tuned_for(options: Mapping[str, Any], device: str | None, threads: int | None) -> dict[str, Any]:
    """More options for `lower`, from a caller that knows where the module will be loaded."""
    return {"device": device, "threads": threads} if options.get("tune") else {}


def entry_points(source: "Graph | Mapping[str, Graph]") -> "dict[str, Graph]":
    from ._graph.graph import Graph

    graphs = dict(source) if isinstance(source, Mapping) else {"main": source}
    if not graphs:
        raise UsageError("a module needs at least one entry point")
    types: dict[str, TensorType] = {}
    for name, graph in graphs.items():
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
            raise UsageError(f"{name!r} cannot name an entry point: use a letter, then letters, digits and _")
        if not isinstance(graph, Graph):
            raise UsageError(
                f"entry point {name}: expected a Graph from read or capture, got {type(graph).__name__}"
            )
        for weight in graph.signature.weights:
            if types.setdefault(weight.name, weight.type) != weight.type:
                raise UsageError(
                    f"entry points share weights by name, but {weight.name} is both "
                    f"{dtypes.spell(types[weight.name])} and {dtypes.spell(weight.type)}"
                )
    return graphs


@tracing_alone()
def import_graphs(graphs: "Mapping[str, Graph]") -> bytes:
    from ._compiler import importer

    announce("import")
    try:
        return importer.import_graphs(dict(graphs))
    except MemoryError:
        raise
    except Exception as failure:
        from ._compiler.import_failures import of_import

        raise of_import(failure, graphs) from None if isinstance(failure, Error) else failure


def lower(
    source: "Graph | Mapping[str, Graph]",
    target: str = "cpu",
    *,
    cache: bool = True,
    keep_f32: str | Sequence[str] = (),
    device: str | None = None,
    threads: int | None = None,
    **options: Any,
) -> Lowered:
    """`device` and `threads` are those to tune for."""
    tune, plans, save_plans = (options.get(name) for name in request.OPTIONS)
    if not tune and (device, threads) != (None, None):
        raise UsageError("device and threads apply to lowering only with tune: give them when loading")
    target = place(target, device, ())[0] if device else target
    resolved, settings, graphs = resolve_target(target), resolve_options(options), entry_points(source)
    if keep_f32:
        from ._graph.keep_f32 import keep_in_f32

        graphs = keep_in_f32(graphs, keep_f32)
        settings = resolve_options({**options, "keep_f32": keep_f32}) if settings.precision else settings
    is_bare, tuning = target in ("cuda", "vulkan"), None
    if plans is not None:
        resolved, tuning = request.following(plans, resolved, is_bare, is_bare and _is_present(target))
    imported = import_graphs(graphs)
    lowered_for = functools.cache(functools.partial(_lower, graphs, imported, settings, cache))
    if tune:
        wanted = request.request_for(tune, device, threads)
        if wanted.found is None:
            from ._tuning import tuner

            own = request.runnable(resolved, lowered_for(resolved)._manifest, wanted.device, is_bare)
            plain, wide = lowered_for(own), request.widened(own) if is_bare else own
            job = tuner.Job(imported, own, wide, settings, plain._manifest, plain._weights)
            wanted.found = tuner.tune(
                job, wanted, lambda each: lowered_for(each).compile()._program, save_plans, cached=cache
            )
        tuning = wanted.found
        resolved = request.with_plans(tuning) if tuning.plans else resolved
    lowered = lowered_for(resolved)
    lowered.report.tuning = tuning
    lowered.report.notes += [tuning.describe()] if tune and tuning else []
    return lowered


def target_with_plans(graph: "Graph", options: Mapping[str, Any]) -> Target:
    """For a caller that runs the passes itself, and has the options of `lower`."""
    is_tuned = any(options.get(name) for name in request.OPTIONS)
    return lower(graph, **options)._target if is_tuned else resolve_target(options["target"])


def _is_present(kind: str) -> bool:
    with contextlib.suppress(DeviceError):
        return bool(discovery.devices(kind))
    return False


def _lower(
    graphs: "Mapping[str, Graph]", imported: bytes, settings: Options, cache: bool, resolved: Target
) -> Lowered:
    bytecode, findings = driver.lower(imported, resolved, settings, cached=cache)
    notes = findings.report.notes
    notes += [note for note in resolved.notes if note not in notes]
    manifest = Manifest(
        Requirements(resolved.name, resolved.kind, resolved.arch, tuple(resolved.features)),
        {name: graph.signature for name, graph in graphs.items()},
        findings.report,
        findings.streamed,
        {name: samples(graph) for name, graph in graphs.items()},
    )
    sources, weights = WeightSet(manifest.source_weights), WeightSet(manifest.weights)
    for name, graph in graphs.items():
        sources.check_agrees_with(graph.weights, f"entry point {name}")
        sources, weights = sources.filled_from(graph.weights), weights.filled_from(graph.weights)
    fallback = None
    if manifest.optional_features:
        fallback = functools.partial(_lower, graphs, imported, settings, cache, without_matrices(resolved))
    return Lowered(bytecode, resolved, manifest, weights, cache, fallback)
