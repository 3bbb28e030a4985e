"""Compares graphs drawn at random from the public set PaddlePaddle/GraphNet with eager.

    python test/dumps/graphnet.py GraphNet/samples --resume outcomes.jsonl

Each `model.py` is read as a dump, with the types in its `weight_meta.py`. The reference is that same file
run as Python, so that it owes nothing to fxkiln's reader: give only a folder that you trust.
Exits with status 1 if a result is wrong or a failure is not a refusal.
"""

import argparse
import ast
import json
import math
import multiprocessing
import random
import re
import sys
import warnings
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import torch

import fxkiln
from fxkiln._base.dtypes import name_of
from fxkiln._diagnose.against_eager import tolerance_for
from fxkiln._diagnose.compare import compare
from fxkiln._graph.trees import flatten
from fxkiln._sources.dumps import ReaderFault

MATCHES, REFUSED, BROKEN, WRONG = "match", "refused", "broken", "wrong"
TOO_LARGE, NO_REFERENCE = "too large", "no reference"
COUNTED = (MATCHES, REFUSED, BROKEN, WRONG)
# Weights of their own spread test the most, but can make a deep net overflow or amplify rounding errors.
SPREADS = (1.0, 0.2)


def literal(node):
    """Also `float("inf")` and the like."""
    if isinstance(node, ast.List):
        return [literal(item) for item in node.elts]
    return float(literal(node.args[0])) if isinstance(node, ast.Call) else ast.literal_eval(node)


def described_tensors(folder):
    classes = ast.parse((folder / "weight_meta.py").read_text()).body
    described = [{line.targets[0].id: literal(line.value) for line in each.body} for each in classes]
    return {meta["name"]: meta for meta in described}


def draw_tensor(meta, spread):
    dtype, shape = getattr(torch, meta["dtype"].removeprefix("torch.")), meta["shape"]
    low, high = meta.get("min_val"), meta.get("max_val")
    if meta.get("data") is not None:
        return torch.tensor(meta["data"], dtype=dtype).reshape(shape)
    if not dtype.is_floating_point:
        return torch.randint(low or 0, 2 if high is None else high + 1, shape).to(dtype)
    mean, std = (meta.get(key) or 0.0 for key in ("mean", "std"))
    mean, std = (mean, std) if math.isfinite(mean + std) else (0.0, 0.1)
    x = torch.empty(shape).uniform_(-1, 1).mul_(3**0.5 * spread * std).add_(mean)
    x = x.abs() if "running_var" in meta["name"] else x
    return (x if low is None and high is None else x.clamp(low, high)).to(dtype)


def eager_forward(folder):
    source = (folder / "model.py").read_text()
    source = re.sub(r'type="cuda",\s*index=\d+', 'type="cpu"', source)
    scope = {"device": torch.device, "inf": math.inf, "nan": math.nan, "math": math}
    exec(re.sub(r'"cuda(:\d+)?"', '"cpu"', source), scope)
    return scope["GraphModule"]().forward


def draw_arguments(forward, tensors, spread):
    torch.manual_seed(0)
    drawn = {name: draw_tensor(tensors[name], spread) for name in forward.__annotations__}
    return {name: int(x) if forward.__annotations__[name] is torch.SymInt else x for name, x in drawn.items()}


def spelt(value):
    return value if isinstance(value, int) else "x".join([*map(str, value.shape), name_of(value.dtype)])


def copies(arguments):
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in arguments.values()]


def worst(got, want, tolerance):
    pairs = enumerate(zip(flatten(got)[0], flatten(want)[0], strict=True))
    comparisons = [compare(f"output {n}", mine, theirs, tolerance) for n, (mine, theirs) in pairs]
    return max(comparisons, key=lambda each: (not each.ok, each.error))


def is_steady(forward, arguments, want, tolerance):
    """Whether eager agrees with itself when its inputs move by a rounding error."""
    nudged = [
        x * (1 + 2.0**-23 * torch.randn(x.shape).sign()) if getattr(x, "dtype", None) == torch.float32 else x
        for x in copies(arguments)
    ]
    return worst(forward(*nudged), want, tolerance / 4).ok


@torch.no_grad()
def judge(folder, target, most_elements):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    tensors, run = described_tensors(folder), None
    if sum(math.prod(meta["shape"]) for meta in tensors.values()) > most_elements:
        return TOO_LARGE, ""
    for spread in SPREADS:
        try:
            forward = eager_forward(folder)
            arguments = draw_arguments(forward, tensors, spread)
            want = forward(*copies(arguments))
        except Exception as error:
            return NO_REFERENCE, f"eager raises {type(error).__name__}: {error}"[:300]
        if any(x.isnan().any() for x in flatten(want)[0] if isinstance(x, torch.Tensor)):
            continue
        try:
            if run is None:
                graph = fxkiln.read(folder / "model.py", shapes={n: spelt(x) for n, x in arguments.items()})
                run = fxkiln.compile(
                    graph, target=target, threads=1 if target == "cpu" else None, cache=False
                )
            comparison = worst(run(*copies(arguments)), want, tolerance_for(graph))
        except Exception as error:
            is_refusal = isinstance(error, fxkiln.ReadError | fxkiln.UnsupportedOpError | fxkiln.CaptureError)
            status = REFUSED if is_refusal and not isinstance(error, ReaderFault) else BROKEN
            return status, f"{type(error).__name__}: {error}"[:1000]
        if comparison.ok:
            return MATCHES, f"{comparison}, spread {spread}"
        if is_steady(forward, arguments, want, comparison.tolerance):
            return WRONG, f"{comparison}, spread {spread}"
    return NO_REFERENCE, "eager gives NaN, or does not agree with itself"


class Apart:
    """Calls functions in another process, so that a crash is one graph's outcome."""

    def __init__(self):
        self._pool = None

    def __call__(self, function, *arguments):
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            return self._pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            self._pool = None
            return BROKEN, "the process died"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--most-kib", type=int, default=256, help="of a model.py (default: 256)")
    parser.add_argument("--most-elements", type=float, default=130e6, help="in all inputs (default: 130e6)")
    parser.add_argument(
        "--resume", type=Path, metavar="FILE", help="keep outcomes here, and skip those it holds"
    )
    parser.add_argument("--retry", action="store_true", help="run again those that did not match")
    options = parser.parse_args()

    known = {}
    if options.resume and options.resume.exists():
        known = {name: rest for name, *rest in map(json.loads, options.resume.read_text().splitlines())}
    models = sorted(options.folder.rglob("model.py"))
    random.Random(options.seed).shuffle(models)
    counts, apart = Counter(), Apart()
    for model in models:
        name = str(model.parent.relative_to(options.folder))
        if sum(counts[status] for status in COUNTED) == options.count:
            break
        if model.stat().st_size > options.most_kib << 10:
            known[name] = TOO_LARGE, ""
        elif name not in known or (options.retry and known[name][0] not in (MATCHES, TOO_LARGE)):
            known[name] = apart(judge, model.parent, options.target, options.most_elements)
            if options.resume:
                with options.resume.open("a") as file:
                    print(json.dumps([name, *known[name]]), file=file)
        status, detail = known[name]
        counts[status] += 1
        if status not in (MATCHES, TOO_LARGE):
            print(f"{name}: {status}: {detail}", flush=True)
    print(", ".join(f"{counts[status]} {status}" for status in (*COUNTED, NO_REFERENCE, TOO_LARGE)))
    return bool(counts[WRONG] or counts[BROKEN] or not counts[MATCHES])


if __name__ == "__main__":
    sys.exit(main())
