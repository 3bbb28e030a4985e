"""Measures fxkiln beside its peers on this machine's CPU, and writes the tables and the chart of the docs.

Each workload runs in a process of its own, with cold compile caches. Results are kept in --results,
so a run can be stopped and finished later with --resume. Those of another machine or of other
versions of the peers are never mixed in.
"""

import argparse
import contextlib
import datetime
import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import report

from fxkiln._base import machine
from fxkiln._base.encodings import PRECISIONS
from fxkiln._base.files import replacing

ROOT = Path(__file__).resolve().parents[1]
PEERS = ("eager", "inductor", "onnxruntime", "openvino", "iree")

_PACKAGES = {
    "torch": "PyTorch",
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "iree-base-runtime": "IREE",
}
_VECTORS = {"avx512f": "AVX-512", "avx2": "AVX2", "sve": "SVE"}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="workloads or groups, in order (default: all)")
    add("--dumps", type=Path, metavar="DIR", help="also measure each .txt dump in this folder")
    add("--against", default=",".join(PEERS), metavar="PEERS", help="default: %(default)s")
    add("--seconds", type=float, default=3.0, help="for each contestant (default: 3)")
    add("--f32-peers", action="store_true", help="peers run an f16 graph only in f32")
    add("--precision", choices=PRECISIONS, help="narrow fxkiln and the peers to this, for inference")
    add("--results", type=Path, default=ROOT / "build" / "benchmarks", metavar="DIR")
    add("--resume", action="store_true", help="skip what --results holds already")
    add("--limit", type=float, metavar="SECONDS", help="stop then, and report what has been measured")
    add("--warm", action="store_true", help="measure nothing: fill the peers' caches, for later runs")
    add("--docs", action="store_true", help="write the results into the README and docs/")
    add("--child", action="store_true", help=argparse.SUPPRESS)
    return parser


def _groups(dumps: Path | None) -> dict[str, list[str]]:
    """The most telling first, and short dumps before long ones."""
    import probes
    import suite
    import training

    files = sorted(dumps.glob("*.txt"), key=lambda path: path.stat().st_size) if dumps else []
    return {
        "models": list(suite.MODELS),
        "training": list(training.WORKLOADS),
        "dumps": [path.name for path in files],
        "others": list(suite.OTHER_MODELS),
        "grouped": list(suite.GROUPED_MODELS),
        "probes": list(probes.PROBES),
    }


def _conditions() -> dict[str, Any]:
    versions = {}
    for package, name in _PACKAGES.items():
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(package).partition("+")[0]
    features = machine.present_features()
    return {
        "processor": machine.cpu_name(),
        "vectors": next(
            (name for feature, name in _VECTORS.items() if feature in features), "128-bit vectors"
        ),
        "cores": machine.core_count(),
        "versions": versions,
    }


def _measure(name: str, group: str, options: argparse.Namespace) -> dict[str, Any]:
    import probes
    import torch
    import workloads

    against = options.against.split(",")
    if options.precision:
        kept = _warm_cache(options, name)
        if options.warm:
            kept.mkdir(exist_ok=True)
        return workloads.narrowed(
            name, options.dumps, against, options.seconds, options.precision, kept if kept.exists() else None
        )
    if group == "probes":
        with torch.no_grad():
            return {"figures": probes.PROBES[name](options.seconds)}
    if group == "training":
        return workloads.training_step(name, against, options.seconds, memory=not options.warm)
    return workloads.inference(
        name, options.dumps, against, options.seconds, not options.f32_peers, memory=not options.warm
    )


def _file(options: argparse.Namespace, name: str) -> Path:
    suffix = f".{options.precision}.json" if options.precision else ".json"
    return Path(options.results, re.sub(r"\W+", "-", name) + suffix)


def _warm_cache(options: argparse.Namespace, name: str) -> Path:
    suffix = ".converted" if options.precision else ".inductor"
    return Path(options.results, re.sub(r"\W+", "-", name) + suffix).resolve()


def _record(name: str, group: str, options: argparse.Namespace) -> None:
    record = _measure(name, group, options)
    if options.warm:
        return
    if _warm_cache(options, name).exists():
        record.get("compile_seconds", {}).pop("inductor", None)
    record |= {"conditions": _conditions(), "date": str(datetime.date.today())}
    with replacing(_file(options, name)) as file:
        file.write(json.dumps(record, indent=1).encode())


def _stored(options: argparse.Namespace, name: str) -> dict[str, Any] | None:
    path = _file(options, name)
    record = json.loads(path.read_text()) if path.exists() else {}
    return record if record.get("conditions") == _conditions() else None


def _measure_in_child(name: str, options: argparse.Namespace, seconds: float | None) -> bool:
    """Raises TimeoutExpired after `seconds`."""
    against = "inductor" if options.warm and not options.precision else options.against
    each = 0 if options.warm else options.seconds
    flags = [f"--against={against}", f"--seconds={each}", f"--results={options.results}"]
    flags += [f"--dumps={options.dumps}"] * bool(options.dumps)
    flags += [f"--precision={options.precision}"] * bool(options.precision)
    flags += ["--f32-peers"] * options.f32_peers + ["--warm"] * options.warm
    if not options.warm:
        _file(options, name).unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="fxkiln-benchmark-", ignore_cleanup_errors=True) as cold:
        cache = warm if (warm := _warm_cache(options, name)).exists() or options.warm else cold
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(cache), "FXKILN_CACHE": "0"}
        command = [sys.executable, __file__, name, "--child", *flags]
        with subprocess.Popen(command, env=environment, process_group=0) as child:
            try:
                return child.wait(seconds) == 0
            finally:
                # Its compilers too, which would slow whatever is timed next.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)


def _measure_all(names: list[str], options: argparse.Namespace) -> list[str]:
    """Returns those that failed."""
    start, failed = time.monotonic(), []
    for position, name in enumerate(names):
        elapsed = time.monotonic() - start
        print(f"{elapsed:4.0f} s: {name}", file=sys.stderr, flush=True)
        try:
            if not _measure_in_child(
                name, options, None if options.limit is None else options.limit - elapsed
            ):
                failed.append(name)
        except subprocess.TimeoutExpired:
            print(f"not reached: {'; '.join(names[position:])}", file=sys.stderr)
            break
    return failed


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    groups = _groups(options.dumps)
    if options.precision:
        del groups["training"], groups["probes"]
    group_of = {name: group for group, names in groups.items() for name in names}
    if unknown := set(options.names) - {*groups, *group_of}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}; choose from {'; '.join([*groups, *group_of])}")
    chosen = dict.fromkeys(name for word in options.names or groups for name in groups.get(word, [word]))
    options.results.mkdir(parents=True, exist_ok=True)
    if options.child:
        (name,) = chosen
        _record(name, group_of[name], options)
        return 0

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinding ends the child.
    failed = _measure_all([n for n in chosen if not (options.resume and _stored(options, n))], options)
    results = {
        group: {name: record for name in names if (record := _stored(options, name))}
        for group, names in groups.items()
    }
    if any(results.values()) and not options.warm and options.precision:
        print(report.narrowed_table(results))
        if options.docs:
            report.write_narrowed(results, options.precision, ROOT)
    elif any(results.values()) and not options.warm:
        print(report.tables(results))
        if options.docs:
            report.write_docs(results, ROOT)
    if failed:
        print(f"failed: {'; '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
