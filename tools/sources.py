"""The options that say what to compile and for which target, shared by several commands."""

import argparse
import contextlib
import dataclasses
import os
import re
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._base.encodings import PRECISIONS
from .._base.errors import UsageError
from .._base.files import is_exported_program
from .._base.progress import announce
from . import terminal
from .values import add_weights, assignments

if TYPE_CHECKING:
    from .._graph.graph import Graph

_KINDS = {
    **dict.fromkeys(["local", "cpu", "llvm-cpu", "local-task", "local-sync"], "cpu"),
    **dict.fromkeys(["vulkan", "vulkan-spirv"], "vulkan"),
    "cuda": "cuda",
}
_KIND_FLAGS = (
    "--iree-hal-target-device",
    "--iree-hal-target-backends",
    "--iree-hal-local-target-device-backends",
)
_ARCH_FLAGS = {
    "cpu": "--iree-llvmcpu-target-cpu",
    "cuda": "--iree-cuda-target",
    "vulkan": "--iree-vulkan-target",
}


@dataclass(frozen=True)
class Source:
    """`model` is the user's own, if there is one, and `keyword_names` the arguments it was given by name."""

    graph: "Graph"
    model: Any = None
    keyword_names: tuple[str, ...] = ()


def add_source(parser: argparse.ArgumentParser, also: str = "") -> None:
    group = parser.add_argument_group("source")
    group.add_argument(
        "source",
        metavar="SOURCE",
        help=f"a dump (- for standard input), a .pt2 file, or file.py:factory, which runs that code{also}",
    )
    add_weights(group)
    group.add_argument(
        "--shape",
        action="append",
        default=[],
        metavar="NAME=TYPE",
        help="a type that a dump omits, such as arg0_1=1x128xi64; may be repeated",
    )
    group.add_argument("--select", type=int, metavar="N", help="which graph of the file, counting from 0")


def add_target(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group(
        "compilation",
        "iree-compile's spelling of targets works too, and other --iree-NAME=VALUE flags go to IREE.",
    )
    group.add_argument(
        "--target", help="cpu (the default), cpu:x86-64-v3, cuda, cuda:sm_80, vulkan, vulkan:llvmpipe..."
    )
    group.add_argument(
        "--skip", action="append", default=[], metavar="PASS", help="leave out an optional pass"
    )
    group.add_argument(
        "--tf32", action="store_true", help="let f32 matmuls use TF32 on CUDA, which is less exact"
    )
    group.add_argument(
        "--precision", choices=PRECISIONS, help="narrow the weights of products and embeddings, for inference"
    )
    group.add_argument(
        "--keep-f32",
        action="extend",
        type=lambda names: names.split(","),
        default=[],
        metavar="NODES",
        help="keep these nodes in f32, whatever the graph or --precision says, such as mm_3,sum_*",
    )
    group.add_argument(
        "--tune",
        action="store_true",
        help="time each kernel's candidate plans on the device, and keep the best",
    )
    group.add_argument(
        "--tune-seconds", type=float, metavar="S", help="tune for about this long (default: 60)"
    )
    group.add_argument("--save-plans", metavar="FILE", help="with --tune, add the choices to this file")
    group.add_argument(
        "--plans", metavar="FILE", help="take the choices in this file, with no need of a device"
    )
    group.add_argument("--no-cache", action="store_true", help="neither read nor write the compile cache")
    for flag in (*_KIND_FLAGS, *_ARCH_FLAGS.values()):
        group.add_argument(flag, dest=flag, help=argparse.SUPPRESS)
    parser.set_defaults(iree_flags=[])


def target(arguments: argparse.Namespace) -> str:
    """The one target that --target and IREE's flags name together."""
    given = vars(arguments)
    named_kind, _, named_arch = (arguments.target or "").partition(":")
    kinds = {named_kind} - {""}
    for flag in _KIND_FLAGS:
        if given[flag] is not None:
            if given[flag] not in _KINDS:
                raise UsageError(
                    f"{flag}={given[flag]} is not supported; the targets are cpu, cuda and vulkan"
                )
            kinds.add(_KINDS[given[flag]])
    kinds = kinds or {kind for kind, flag in _ARCH_FLAGS.items() if given[flag]} or {"cpu"}
    if len(kinds) > 1:
        raise UsageError(f"the options name more than one target: {' and '.join(sorted(kinds))}")
    kind = kinds.pop()
    arches = {named_arch, given.get(_ARCH_FLAGS.get(kind, "")) or ""} - {""}
    if len(arches) > 1:
        raise UsageError(f"the options name more than one {kind} target: {' and '.join(sorted(arches))}")
    arch = arches.pop() if arches else ""
    return kind if not arch or (kind, arch) == ("cpu", "host") else f"{kind}:{arch}"


def options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `Graph.lower`. They are checked here, before a large source is read."""
    from .. import _stages

    chosen = {"skip": tuple(arguments.skip), "tf32": arguments.tf32}
    if arguments.precision:
        chosen |= {"precision": arguments.precision, "keep_f32": tuple(arguments.keep_f32)}
    chosen |= _tuning_options(arguments)
    _stages.resolve_target(target(arguments))
    _stages.resolve_options(chosen)
    return {"target": target(arguments), "cache": not arguments.no_cache, **chosen}


def _tuning_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The one request serves all of a command's compiles, so that a bisection does not tune again."""
    from .._tuning import request

    given = vars(arguments)
    if "tune_request" not in given:
        if arguments.tune_seconds is not None and not 0 < arguments.tune_seconds < float("inf"):
            raise UsageError(f"--tune-seconds must be a positive time, got {arguments.tune_seconds}")
        tune = arguments.tune_seconds or arguments.tune
        given["tune_request"] = tune and request.request_for(tune, given.get("device"), given.get("threads"))
    chosen = {"tune": given["tune_request"], "plans": arguments.plans, "save_plans": arguments.save_plans}
    return {name: value for name, value in chosen.items() if value not in (None, False)}


def is_factory(source: str) -> bool:
    return bool(re.fullmatch(r".+\.py:[\w.]+", source)) and not os.path.exists(source)


def is_language_model(source: str) -> bool:
    return source.startswith("hf:") and not os.path.exists(source)


def is_dump(source: str) -> bool:
    return not is_factory(source) and not is_exported_program(source)


def read(arguments: argparse.Namespace, *, quiet: bool = False) -> Source:
    """Reads SOURCE, and prints what was assumed. With a live model, --weights swaps its checkpoint."""
    from .. import _api

    if is_language_model(arguments.source):
        raise UsageError(f"only `fxkiln compile` takes a language model such as {arguments.source}")
    shapes = assignments(arguments.shape, "--shape", "arg0_1=1x128xi64") or None
    if is_factory(arguments.source):
        if shapes or arguments.select is not None:
            raise UsageError("--shape and --select apply only to dumps")
        announce("capture", arguments.source)
        # What the user's code prints must not mix with the command's results.
        with contextlib.redirect_stdout(sys.stderr):
            source = _from_factory(arguments.source)
    else:
        weights = (arguments.weights or None) if is_dump(arguments.source) else None
        source = Source(_api.read(arguments.source, weights=weights, shapes=shapes, select=arguments.select))
    if not quiet:
        for text in source.graph.assumptions:
            terminal.note(f"assumed: {text}")
        for text in source.graph.notes:
            terminal.note(f"note: {text}")
    if arguments.weights and not is_dump(arguments.source):
        source = _with_checkpoint(source, arguments.weights)
    if arguments.keep_f32:
        from .._graph.keep_f32 import keep_in_f32

        graph = keep_in_f32({"main": source.graph}, arguments.keep_f32)["main"]
        source = dataclasses.replace(source, graph=graph)
    return source


def _from_factory(name: str) -> Source:
    from .. import _api
    from .._sources.live.factories import run_factory

    made = run_factory(name)
    graph = _api.capture(made.model, made.args, made.kwargs, dynamic_shapes=made.dynamic_shapes)
    return Source(dataclasses.replace(graph, source=name), made.model, tuple(made.kwargs or ()))


def _with_checkpoint(source: Source, paths: list[str]) -> Source:
    """The user's model no longer has the graph's weights, so it is left behind."""
    from .._runtime.weights import WeightSet

    graph = source.graph
    own = WeightSet({weight.name: weight for weight in graph.signature.weights}).filled_from(graph.weights)
    weights = WeightSet.from_checkpoint(own.declared, paths, own.names).merged_with(own)
    return Source(dataclasses.replace(graph, weights={name: weights.array(name) for name in weights.names}))
