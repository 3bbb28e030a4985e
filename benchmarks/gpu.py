"""GPU code of the benchmark suite, and of any dumps that are named.

bundle    builds an archive that checks and times it all on a machine with a device
examine   checks its binaries for every target with ptxas and spirv-val
compare   counts its dispatches and bytes moved beside stock IREE's
"""

import argparse
import re
import statistics
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

import fxkiln
from fxkiln._base.progress import listening
from fxkiln._diagnose.bench.peers import quietly
from fxkiln._diagnose.bench.subject import Workload
from fxkiln._graph.ranges import samples
from fxkiln._runtime.sampling import RandomWeights, random_inputs
from fxkiln.pipelines import gpu, parse_target
from gpu_check import binaries, bundle, cases, narrow_layers, steps, stock
from gpu_check.hopper_cases import HOPPER_LARGE

TARGETS = [*(f"cuda:{arch}" for arch in gpu.CUDA), *(f"vulkan:{profile}" for profile in gpu.VULKAN)]
CPU_TARGETS = ("cpu:x86-64-v4", "cpu:x86-64-v3")


def workloads(options: argparse.Namespace) -> Iterator[tuple[str, fxkiln.Graph]]:
    from suite import MODELS

    for name, factory in MODELS.items():
        if re.search(options.only, name):
            torch.manual_seed(0)
            yield name, fxkiln.capture(*factory())
    for path in options.dumps:
        yield path.stem, fxkiln.read(path)


def entries(options: argparse.Namespace, target: str) -> Iterator[bundle.Entry]:
    """The most telling first: one small case of each kind, training, whole models, and then the rest."""
    from suite import MODELS

    kernels = bundle.kernel_cases(target)

    def named(sources: Mapping[str, cases.Case | steps.Training], timed: bool) -> Iterator[bundle.Entry]:
        for name, source in sources.items():
            if re.search(options.only, name):
                made = source.capture() if isinstance(source, cases.Case) else source
                yield bundle.Entry(name, made, timed, candidates=options.candidates // 4 * timed)

    yield from named({name: kernels.pop(name) for name in cases.ONE_OF_EACH}, timed=False)
    yield from named(steps.STEPS, timed=False)
    for name, graph in workloads(options):
        cpu_targets = (options.cpu_target or CPU_TARGETS) if name in MODELS else ()
        yield bundle.Entry(name, graph, timed=True, cpu_targets=cpu_targets, candidates=options.candidates)
    large = [name for name in kernels if name in cases.LARGE | HOPPER_LARGE]
    yield from named({name: kernels.pop(name) for name in large} | steps.LARGE, timed=True)
    yield from named(kernels, timed=False)
    for name, layer in (narrow_layers.SMALL | narrow_layers.LARGE).items():
        if re.search(options.only, name):
            yield bundle.Entry(name, layer.capture(), name in narrow_layers.LARGE, precision=layer.precision)


def build_bundle(options: argparse.Namespace) -> int:
    (target,) = options.target or ["cuda:sm_90a"]
    with listening(lambda stage, name: print(name, flush=True) if stage == "bundle" else None):
        bundle.build(options.output, target, entries(options, target), plans=options.plans)
    print(f"{options.output}: {options.output.stat().st_size / 1e6:.1f} MB; run it with python")
    return 0


def examine(options: argparse.Namespace) -> int:
    problems = 0
    for name, graph in workloads(options):
        for target in options.target or TARGETS:
            found = binaries.examine(graph.lower(target))
            kernels = found.kernels.values()
            facts = [f"{len(kernels)} kernels", f"{max(k.shared_bytes for k in kernels)} bytes shared"]
            if target.startswith("cuda"):
                facts.append(f"{max(k.registers for k in kernels)} registers")
            facts.append(f"{found.tensor_core_flops / max(found.flops, 1):.1%} of FLOPs on matrix units")
            if target.endswith("sm_90a"):
                facts.append(f"{found.wgmma_flops / max(found.flops, 1):.1%} on wgmma")
            print(f"{name} on {target}: {', '.join(facts)}", *found.problems, sep="\n  ", flush=True)
            problems += len(found.problems)
    return 1 if problems else 0


def compare(options: argparse.Namespace) -> int:
    (target,) = options.target or ["cuda:sm_80"]
    ratios = []
    for name, graph in workloads(options):
        launches = [each for each in graph.lower(target).report.dispatches if not each.at_load]
        ours = stock.Traffic(len(launches), sum(each.bytes_moved for each in launches))
        drawn = samples(graph)
        missing = [weight.name for weight in graph.signature.weights if weight.name not in graph.weights]
        weights = RandomWeights(graph.signature, drawn, missing)
        try:
            with quietly():
                workload = Workload(graph, random_inputs(graph.signature, drawn), weights)
                theirs = stock.stock_traffic(workload, parse_target(target))
            outcome = "it does not compile"
        except Exception as error:  # Stock import fails in many ways.
            theirs, outcome = None, f"import fails: {str(error).strip().splitlines()[0][:80]}"
        if theirs:
            ratios.append((ours.dispatches / theirs.dispatches, ours.bytes_moved / theirs.bytes_moved))
            outcome = _spelled(theirs)
        print(f"{name}: {_spelled(ours)}; stock IREE: {outcome}", flush=True)
    if ratios:
        dispatches, moved = (1 - statistics.geometric_mean(each) for each in zip(*ratios, strict=True))
        print(f"geometric mean of {len(ratios)}: {dispatches:.0%} fewer dispatches, {moved:.0%} fewer bytes")
    return 0


def _spelled(traffic: stock.Traffic) -> str:
    return f"{traffic.dispatches} dispatches, {traffic.bytes_moved / 1e6:.1f} MB"


def main() -> int:
    commands = {"bundle": build_bundle, "examine": examine, "compare": compare}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("command", choices=commands)
    parser.add_argument("dumps", nargs="*", type=Path, metavar="DUMP")
    parser.add_argument("--target", action="append", help="examine takes several, and by default all")
    parser.add_argument("--only", default="", metavar="REGEX", help="the models and kernels to take, by name")
    parser.add_argument("-o", "--output", type=Path, default=Path("gpu-check.pyz"), help="for bundle")
    parser.add_argument(
        "--candidates",
        type=int,
        default=40,
        metavar="N",
        help="plans that the bundle carries to tune a model; a large kernel gets a quarter (%(default)s)",
    )
    parser.add_argument("--plans", metavar="FILE", help="build the bundle's modules with these tuned plans")
    parser.add_argument(
        "--cpu-target",
        action="append",
        help=f"of the bundle's CPU modules; the first that fits runs (default: {', '.join(CPU_TARGETS)})",
    )
    options = parser.parse_intermixed_args()
    if options.command != "examine" and len(options.target or ()) > 1:
        parser.error(f"{options.command} takes one target")
    try:
        return commands[options.command](options)
    except fxkiln.Error as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status


if __name__ == "__main__":
    sys.exit(main())
