"""Builds transformers' architectures small, compiles each with default settings, and compares it with eager.

    python test/models/sweep.py --resume FILE           every one that FILE has no outcome for
    python test/models/sweep.py --resume FILE --retry   and those that failed
    python test/models/sweep.py 'qwen*' llava           only these

One module must serve two sizes. Where it cannot, and `torch.export`'s program cannot either, the lengths and
then the batch are made static. Exits with status 1 if a result is wrong or an error is not fxkiln's.
"""

import argparse
import fnmatch
import json
import logging
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import tiny_models
import torch
import transformers as hf
from architectures import ARCHITECTURES, SIZES
from pretrained import tensors
from torch.export import Dim

import fxkiln
from fxkiln._diagnose.compare import TOLERANCES, compare
from fxkiln._sources.live.flat_model import quietly

MATCHES, NOT_EXPORTED, REFUSED, BROKEN, WRONG = "matches", "not exported", "refused", "broken", "wrong"
_DYNAMIC_AXES = (("batch", "length", "target"), ("batch",), ())


class _Tensors(torch.nn.Module):
    """`torch.export` refuses any model that returns a key-value cache, which would excuse too many."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, call):
        return tensors(self.model(**call))


def _shapes(axes, dims):
    return {name: {n: dims[axis] for n, axis in enumerate(own) if axis in dims} for name, own in axes.items()}


def _exports(model, calls, axes, dynamic):
    """Whether `torch.export` gives one program for all of `calls`."""
    try:
        with quietly():
            shapes = _shapes(axes, dict.fromkeys(dynamic, Dim.AUTO))
            program = torch.export.export(_Tensors(model), (calls[0],), dynamic_shapes=(shapes,)).module()
            for call in calls:
                program(call)
    except Exception:
        return False
    return True


def _mismatch(model, calls, shapes, options):
    run = fxkiln.compile(model, (), calls[0], dynamic_shapes=shapes, target=options.target)
    for call in calls:
        got, want = tensors(run(**call)), tensors(model(**call))
        if len(got) != len(want):
            return f"{len(got)} results, not {len(want)}"
        for index, pair in enumerate(zip(got, want, strict=True)):
            if not (comparison := compare(f"result {index}", *pair, TOLERANCES["f32"])).ok:
                return str(comparison)
    return ""


def outcome(name, options):
    """A status, and either the axes that were dynamic or what went wrong."""
    architecture = ARCHITECTURES[name]

    def build():
        return tiny_models.build(name, architecture.head, architecture.settings)

    def calls_at(*sizes):
        described = [architecture.call(config, *size) for size in sizes]
        calls = [{key: value for key, (value, _) in call.items()} for call in described]
        return calls, {key: own.split() for key, (_, own) in described[0].items()}

    config = build().config
    calls, axes = calls_at(*SIZES)
    if options.eager:
        results = [result for call in calls for result in tensors(build()(**call))]
        return MATCHES if all(result.isfinite().all() for result in results) else BROKEN, "in eager"
    present, detail = {axis for own in axes.values() for axis in own}, ""
    for dynamic in dict.fromkeys(tuple(a for a in each if a in present) for each in _DYNAMIC_AXES):
        if "length" not in dynamic:
            calls, _ = calls_at(*((batch, SIZES[0][1]) for batch, _ in SIZES))
        shapes = _shapes(axes, {axis: Dim(axis) for axis in dynamic})
        try:
            for group in [calls] if dynamic else [[call] for call in calls]:
                if problem := _mismatch(build(), group, shapes, options):
                    return WRONG, problem
            return MATCHES, f"dynamic: {', '.join(dynamic) or 'nothing'}{detail and f'; with more, {detail}'}"
        except fxkiln.Error as error:
            detail = f"{type(error).__name__}: {error}"
            if options.debug:
                traceback.print_exc()
        if _exports(build(), calls if dynamic else calls[:1], axes, dynamic):
            return REFUSED, detail
    return NOT_EXPORTED, detail


def summary(outcomes):
    counts = Counter(status for status, _ in outcomes.values())
    accepted = len(outcomes) - counts[NOT_EXPORTED]
    rest = ", ".join(f"{counts[status]} {status}" for status in (REFUSED, BROKEN, WRONG))
    return (
        f"{len(outcomes)} architectures; neither fxkiln nor torch.export takes {counts[NOT_EXPORTED]}. "
        f"Of the others {counts[MATCHES]} match eager ({counts[MATCHES] / max(accepted, 1):.1%}); {rest}."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--target", default="cpu")
    parser.add_argument("--resume", type=Path, metavar="FILE", help="keep outcomes here")
    parser.add_argument("--retry", action="store_true", help="run again those in FILE that did not match")
    parser.add_argument("--eager", action="store_true", help="only check that the small models run in eager")
    parser.add_argument("--debug", action="store_true", help="print tracebacks")
    options = parser.parse_args()
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    torch.set_grad_enabled(False)

    names = [n for p in options.patterns for n in ARCHITECTURES if fnmatch.fnmatch(n, p)]
    outcomes = {}
    if options.resume and options.resume.exists():
        rows = map(json.loads, options.resume.read_text().splitlines())
        outcomes = {name: row for name, *row in rows if name in names}

    def keep(name, *row):
        outcomes[name] = row
        if options.resume:
            with options.resume.open("a") as file:
                print(json.dumps([name, *row]), file=file)

    for name in dict.fromkeys(names):
        if name in outcomes and (outcomes[name][0] == MATCHES or not options.retry):
            continue
        start = time.perf_counter()
        keep(name, BROKEN, "the process ended")
        try:
            keep(name, *outcome(name, options))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            keep(name, BROKEN, f"{type(error).__name__}: {error}\n  at {place.filename}:{place.lineno}")
            if options.debug:
                traceback.print_exc()
        print(f"{name} ({time.perf_counter() - start:.0f} s): {': '.join(outcomes[name])}", flush=True)
    print(summary(outcomes))
    return any(status in (BROKEN, WRONG) for status, _ in outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
