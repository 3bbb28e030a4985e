"""Time a graph beside other ways to run it, after checking each against eager PyTorch."""

import argparse
import dataclasses
import importlib.util
from typing import TYPE_CHECKING, Any

from ..._base.errors import UsageError
from .. import graph_values, sources, terminal, values

if TYPE_CHECKING:
    from ..._diagnose.bench.benchmark import Entry, Result
    from ..._diagnose.bench.profile import KernelTime, Profile
    from ..._diagnose.bench.subject import Workload

_BUILT_IN_PEERS = ("eager", "inductor")
_OPTIONAL_PEERS = ("onnxruntime", "openvino")


def configure(parser: argparse.ArgumentParser) -> None:
    sources.add_source(parser)
    sources.add_target(parser)
    values.add_inputs(parser)
    values.add_device(parser)
    parser.add_argument(
        "--against",
        metavar="PEERS",
        help="any of eager,inductor,onnxruntime,openvino,iree, or none "
        "(default: the first four, where they are installed and have any --precision)",
    )
    parser.add_argument("--seconds", type=float, default=2.0, help="time for each contestant (default 2)")
    parser.add_argument(
        "--f32-peers",
        action="store_true",
        help="let peers run a half-precision graph only in f32, not also as written",
    )
    parser.add_argument("--profile", action="store_true", help="time each kernel, in place of the peers")
    parser.add_argument("--json", action="store_true", help="print the measurements as JSON")


def _peers(against: str | None, precision: str | None) -> list[str]:
    from ..._diagnose.bench.narrow_peers import PEERS_AT

    if against is None:
        installed = [*_BUILT_IN_PEERS, *filter(importlib.util.find_spec, _OPTIONAL_PEERS)]
        return [name for name in installed if precision is None or name in PEERS_AT[precision]]
    return [name.strip() for name in against.split(",") if name.strip() not in ("", "none")]


def main(arguments: argparse.Namespace) -> int:
    from ..._diagnose.bench.benchmark import benchmark
    from ..._diagnose.bench.subject import Workload

    if not 0 <= arguments.seconds < float("inf"):
        raise UsageError(f"--seconds must be a time, got {arguments.seconds}")
    options = sources.options(arguments)
    options["cache"] = False
    source = sources.read(arguments)
    graph = source.graph
    weights = graph_values.weights_for_graph(arguments, graph)
    workload = Workload(
        graph, graph_values.inputs_for_graph(arguments, graph), weights, source.model, source.keyword_names
    )
    if arguments.profile:
        return _profile(workload, arguments, options)
    result = benchmark(
        workload,
        against=_peers(arguments.against, arguments.precision),
        device=arguments.device,
        threads=arguments.threads,
        seconds=arguments.seconds,
        half_peers=not arguments.f32_peers,
        iree_flags=arguments.iree_flags,
        **options,
    )
    if arguments.json:
        terminal.say_json(as_json(result))
    else:
        print_result(result)
    return 1 if result.fxkiln.problem else 0


def _profile(workload: "Workload", arguments: argparse.Namespace, options: dict[str, Any]) -> int:
    from ..._diagnose.bench.profile import profile

    settings = {name: getattr(arguments, name) for name in ("threads", "seconds", "iree_flags")}
    timed = profile(workload.graph, workload.inputs, workload.weights, **settings, **options)
    if arguments.json:
        described = dataclasses.asdict(timed)
        for entry, kernel in zip(described["kernels"], timed.kernels, strict=True):
            entry["share_of_peak"] = timed.share_of_peak(kernel)
        terminal.say_json(described)
    else:
        print_profile(timed)
    return 0


def print_profile(timed: "Profile") -> None:
    launches: dict[str, list[KernelTime]] = {}
    for kernel in timed.kernels:
        launches.setdefault(kernel.dispatch.kernel, []).append(kernel)
    rows = [["kernel", "launches", "ms", "of call", "rate", "of peak", "source ops"]]
    for name, group in sorted(launches.items(), key=lambda item: -sum(k.seconds for k in item[1])):
        seconds, work = max(sum(kernel.seconds for kernel in group), 1e-9), group[0].dispatch
        mean = dataclasses.replace(group[0], seconds=seconds / len(group))
        amount, unit = (work.flops, "GFLOP/s") if work.flops else (work.bytes_moved, "GB/s")
        rate = f"{amount / mean.seconds / 1e9:.1f} {unit}"
        ops = " ".join(dict.fromkeys(op.op.split(".")[1] for op in work.ops))
        shares = f"{seconds / timed.call_seconds:.0%}", f"{timed.share_of_peak(mean):.0%}"
        place = f" ({work.ops[0].location})" if work.ops else ""
        rows.append([name, str(len(group)), f"{seconds * 1e3:.3f}", shares[0], rate, shares[1], ops + place])
    terminal.say_table(rows, right=(1, 2, 3, 4, 5))
    terminal.say(
        f"a call takes {timed.call_seconds * 1e3:.3f} ms; "
        f"the peaks are {timed.fma_peak_flops / 1e9:.0f} GFLOP/s "
        f"and {timed.bandwidth_bytes / 1e9:.0f} GB/s from main memory"
    )


def as_json(result: "Result") -> dict[str, Any]:
    best = result.best()
    return {
        "ok": not result.fxkiln.problem,
        **dataclasses.asdict(result),
        "best_peer": best and best.label,
        "speedup": result.speedup,
        "share_of_peak": result.share_of_peak,
    }


def _row(entry: "Entry", own: "Entry") -> list[str]:
    loss = [] if own.loss is None else ["" if entry.loss is None else f"{entry.loss:.2g}"]
    if entry.timing is None or own.timing is None:
        return [entry.label, "-", "", "", "", *loss, entry.problem]
    ratio = entry.timing.median_seconds / own.timing.median_seconds
    setup = f"{entry.compile_seconds or 0:.1f}"
    return [
        entry.label,
        f"{entry.timing.median_seconds * 1e3:.3f}",
        f"{ratio:.2f}",
        str(entry.timing.calls),
        setup,
        *loss,
        entry.problem,
    ]


def print_result(result: "Result") -> None:
    own, threads = result.fxkiln, terminal.counted(result.threads, "thread")
    terminal.say(f"{result.source} for {result.target} on {result.device}, {threads}")
    header = ["", "median ms", "/ fxkiln", "calls", "compile s", *["loss"] * (own.loss is not None), ""]
    terminal.say_table([header, *(_row(entry, own) for entry in (own, *result.peers))], right=(1, 2, 3, 4))
    if (best := result.best()) and result.speedup:
        where = "" if result.target.startswith("cpu") else " on the CPU"
        terminal.say(f"speed: {result.speedup:.2f} times the best peer{where}, {best.label}")
    if own.timing and result.share_of_peak is not None and result.fma_peak_flops:
        terminal.say(
            f"arithmetic: {result.flops / own.timing.median_seconds / 1e9:.1f} GFLOP/s, "
            f"{result.share_of_peak:.0%} of the measured FMA peak of {result.fma_peak_flops / 1e9:.0f}"
        )
    running = f", {terminal.size(result.run_peak_bytes)} to load and run" if result.run_peak_bytes else ""
    terminal.say(f"peak memory: {terminal.size(result.compile_peak_bytes)} in the compiler{running}")
