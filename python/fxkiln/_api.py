"""`read`, `capture` and `compile`."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _stages
from ._base.errors import UsageError
from ._base.files import PathLike, is_exported_program
from ._base.progress import announce
from ._graph.exclusive import tracing_alone
from ._runtime.module import Module
from ._runtime.weights import Weights

if TYPE_CHECKING:
    from ._graph.graph import Graph


def read(
    source: PathLike,
    *,
    weights: Weights | None = None,
    shapes: Mapping[str, Any] | None = None,
    select: int | None = None,
) -> "Graph":
    """Reads a dumped graph, which is parsed and never executed, or a .pt2 file, which must be trusted.

    `weights`, a mapping or a .safetensors path, gives tensors that a dump names but does not hold.
    `shapes`, such as {"arg0_1": "1x128xi64"}, gives types that it omits.
    `select` picks one of several graphs in the file, counting from 0.
    """
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"expected the path of a dump, got {type(source).__name__}")
    announce("read", str(source))
    with tracing_alone():
        if is_exported_program(source):
            _refuse("an exported program", weights=weights, shapes=shapes, select=select)
            from ._sources.live.archives import capture_pt2

            return capture_pt2(os.fspath(source))
        from ._sources import dumps

        return dumps.read(source, weights=weights, shapes=shapes, select=select)


def capture(
    model: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> "Graph":
    """Traces a module or function on example arguments, or takes an ExportedProgram.

    `dynamic_shapes` is as for `torch.export.export`.
    """
    announce("capture")
    with tracing_alone():
        from ._sources.live.capture import capture as trace

        return trace(model, () if args is None else args, kwargs, dynamic_shapes=dynamic_shapes)


def compile(
    source: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    target: str = "cpu",
    weights: Weights | None = None,
    shapes: Mapping[str, Any] | None = None,
    select: int | None = None,
    dynamic_shapes: Any = None,
    device: str | None = None,
    threads: int | None = None,
    seed: int | None = None,
    cache: bool = True,
    iree_flags: Sequence[str] = (),
    keep_f32: str | Sequence[str] = (),
    **options: Any,
) -> Module:
    """Compiles `source` and loads it.

    `source` is a path for `read`; a module, function or ExportedProgram for `capture`; a Graph; or a
    mapping of entry-point names to Graphs, which then share weights and state by name.
    `device`, `threads` and `seed` are as for `load`, and `options` as for `Graph.lower`.
    `keep_f32` names half-precision nodes to compute and keep in f32.

    If weights lack values, the module can be saved but not called. To compile for a device that is
    absent, use `graph.lower(target).compile().save(path)`.
    """
    from ._graph.graph import Graph
    from ._graph.trees import flatten

    parameters = source.parameters() if callable(getattr(source, "parameters", None)) else ()
    target, device = _stages.place(target, device, [*flatten((args, kwargs))[0], *parameters])
    _stages.resolve_options(options)
    graphs: Graph | Mapping[str, Graph]
    if isinstance(source, str | os.PathLike):
        _refuse("a file", args=args, kwargs=kwargs, dynamic_shapes=dynamic_shapes)
        if is_exported_program(source):
            graphs = read(source, shapes=shapes, select=select)
        else:
            graphs, weights = read(source, weights=weights, shapes=shapes, select=select), None
    elif isinstance(source, Graph | Mapping):
        _refuse(
            "a Graph", args=args, kwargs=kwargs, dynamic_shapes=dynamic_shapes, shapes=shapes, select=select
        )
        graphs = source
    else:
        _refuse("a live model", shapes=shapes, select=select)
        graphs = capture(source, args, kwargs, dynamic_shapes=dynamic_shapes)
    options |= _stages.tuned_for(options, device, threads)
    lowered = _stages.lower(graphs, target, cache=cache, keep_f32=keep_f32, **options)
    compiled = lowered.compile(iree_flags=iree_flags)
    return compiled._start(device, weights, threads, seed, allow_missing=True)


def _refuse(kind: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise UsageError(f"{name} does not apply to {kind}")
