"""Measures fxkiln beside its peers on this machine's CPU, and writes the tables and the chart of the docs.

Each workload runs in a process of its own, with cold compile caches. Results are kept in --results,
so a run can be stopped and finished later with --resume.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
PEERS = ("eager", "inductor", "onnxruntime", "openvino", "iree")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="a workload or a group (default: all)")
    parser.add_argument(
        "--dumps", type=Path, metavar="DIR", help="also measure each .txt dump in this folder"
    )
    parser.add_argument("--against", default=",".join(PEERS), metavar="PEERS", help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=3.0, help="for each contestant (default: 3)")
    parser.add_argument("--f32-peers", action="store_true", help="peers run an f16 graph only in f32")
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "benchmarks", metavar="DIR")
    parser.add_argument("--resume", action="store_true", help="skip what --results holds already")
    parser.add_argument("--docs", action="store_true", help="write the results into docs/")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    return parser


def _groups(dumps: Path | None) -> dict[str, list[str]]:
    import probes
    import suite
    import training

    return {
        "models": list(suite.MODELS),
        "dumps": sorted(path.name for path in dumps.glob("*.txt")) if dumps else [],
        "others": list(suite.OTHER_MODELS),
        "training": list(training.WORKLOADS),
        "probes": list(probes.PROBES),
    }


def _measure(name: str, group: str, options: argparse.Namespace) -> dict[str, Any]:
    import probes
    import torch
    import workloads

    against = options.against.split(",")
    if group == "training":
        return workloads.training_step(name, against, options.seconds)
    if group == "probes":
        with torch.no_grad():
            return probes.PROBES[name](options.seconds)
    return workloads.inference(name, options.dumps, against, options.seconds, not options.f32_peers)


def _file(options: argparse.Namespace, name: str) -> Path:
    return Path(options.results, re.sub(r"\W+", "-", name) + ".json")


def _measure_in_child(name: str, options: argparse.Namespace) -> bool:
    flags = [f"--against={options.against}", f"--seconds={options.seconds}", f"--results={options.results}"]
    flags += [f"--dumps={options.dumps}"] * bool(options.dumps) + ["--f32-peers"] * options.f32_peers
    print(f"measuring {name}", file=sys.stderr, flush=True)
    with tempfile.TemporaryDirectory(prefix="fxkiln-benchmark-") as caches:
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": caches, "FXKILN_CACHE": "0"}
        return (
            subprocess.run([sys.executable, __file__, name, "--child", *flags], env=environment).returncode
            == 0
        )


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    groups = _groups(options.dumps)
    group_of = {name: group for group, names in groups.items() for name in names}
    if unknown := set(options.names) - {*groups, *group_of}:
        parser.error(f"unknown: {', '.join(sorted(unknown))}; choose from {'; '.join([*groups, *group_of])}")
    chosen = [
        name for name, group in group_of.items() if not options.names or {name, group} & {*options.names}
    ]
    options.results.mkdir(parents=True, exist_ok=True)
    if options.child:
        (name,) = chosen
        _file(options, name).write_text(json.dumps(_measure(name, group_of[name], options), indent=1))
        return 0

    pending = [name for name in chosen if not (options.resume and _file(options, name).exists())]
    failed = [name for name in pending if not _measure_in_child(name, options)]
    import report

    results = {
        group: {
            n: json.loads(_file(options, n).read_text())
            for n in names
            if _file(options, n).exists() and n not in failed
        }
        for group, names in groups.items()
    }
    print(report.tables(results))
    if options.docs:
        report.write_docs(results, ROOT / "docs")
    if failed:
        print(f"failed: {'; '.join(failed)}", file=sys.stderr)
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
