"""Measures what a service sees: the cold start, the memory of several loads, and calls that overlap.

MiniLM-L6 with a dynamic length runs beside one ONNX Runtime session. Each figure comes from new processes
that never import torch, with the files in the page cache.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

RUNTIMES = ("fxkiln", "onnxruntime")
_LENGTHS = (12, 128, 31, 64, 20, 97, 45, 256, 16, 57)
_CALLERS = 4
_FIRST_RESULT = {
    "fxkiln": "import fxkiln; m = fxkiln.load('minilm.vmfb'); m(x)",
    "onnxruntime": "import onnxruntime as o; m = o.InferenceSession('minilm.onnx'); m.run(None, {'x': x})",
}


def _build(folder: Path) -> None:
    import numpy as np
    import suite
    import torch

    import fxkiln
    from fxkiln._diagnose.bench.peers import quietly

    torch.manual_seed(0)
    model, arguments = suite.minilm()
    sizes = ({1: torch.export.Dim("tokens", max=512)},)
    fxkiln.capture(model, arguments, dynamic_shapes=sizes).lower().compile().save(folder / "minilm.vmfb")
    with quietly():
        torch.onnx.export(model, arguments, folder / "minilm.onnx", dynamic_shapes=sizes, verbose=False)
    with torch.no_grad():
        inputs = [torch.randint(30000, (1, length)) for length in _LENGTHS]
        np.savez(folder / "cases.npz", *(each.numpy() for x in inputs for each in (x, model(x))))
    layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(12)))
    fxkiln.capture(layers, (torch.ones(4, 2048),)).lower().compile().save(folder / "large.vmfb")
    for name in ("minilm.vmfb", "large.vmfb"):
        fxkiln.load(folder / name)  # The first load writes the packed file.


def _kibibytes(path: str, *names: str) -> int:
    return sum(map(int, re.findall(rf"(?m)^(?:{'|'.join(names)}):\s*(\d+)", Path(path).read_text())))


def _three_loads() -> dict[str, float]:
    import numpy as np

    import fxkiln

    modules = [fxkiln.load("large.vmfb") for _ in range(3)]
    for module in modules:
        module(np.ones((4, 2048), np.float32))
    return {"private": _kibibytes("/proc/self/smaps_rollup", "Private_Clean", "Private_Dirty") / 1024}


def _opened(runtime: str, threads: int | None) -> Callable[[Any], Any]:
    if runtime == "fxkiln":
        import fxkiln

        return fxkiln.load("minilm.vmfb", threads=threads)
    import onnxruntime

    from fxkiln._base import machine

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads or machine.core_count()
    session = onnxruntime.InferenceSession("minilm.onnx", options)
    return lambda x: session.run(None, {"x": x})[0]


def _serve(runtime: str, threads: int | None, callers: int, seconds: float) -> dict[str, float]:
    from concurrent.futures import ThreadPoolExecutor

    import numpy as np

    arrays = list(np.load("cases.npz").values())
    cases, call = list(zip(arrays[::2], arrays[1::2], strict=True)), _opened(runtime, threads)

    def verify(first: int) -> None:
        for x, want in cases[first:] + cases[:first]:
            if not np.abs(call(x) - want).max() <= 1e-3 * np.abs(want).max():
                raise SystemExit(f"{runtime} does not match eager")

    def work(first: int) -> float:
        """In rounds of all the lengths, with a part of one counted by its tokens."""
        tokens, turn = 0, first
        while time.perf_counter() < start + seconds:
            call(x := cases[turn % len(cases)][0])
            tokens, turn = tokens + x.size, turn + 1
        return tokens / statistics.mean(_LENGTHS)

    with ThreadPoolExecutor(callers) as pool:
        list(pool.map(verify, range(callers)))
        start, used = time.perf_counter(), time.process_time()
        calls = sum(pool.map(work, range(callers)))
    return {
        "rate": calls / (time.perf_counter() - start),
        "cpu": 1e3 * (time.process_time() - used) / calls,
        "peak": _kibibytes("/proc/self/status", "VmHWM") / 1024,
    }


def _in_a_child(folder: Path, function: str, *arguments: Any) -> Any:
    command = [sys.executable, Path(__file__).resolve(), "--child", json.dumps([function, *arguments])]
    return json.loads(
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1]
    )


def _cold_start(folder: Path, runtime: str) -> float:
    code = (
        f"import numpy, time; x = numpy.ones((1, 128), 'int64'); {_FIRST_RESULT[runtime]}; print(time.time())"
    )
    start = time.time()
    return (
        float(
            subprocess.run(
                [sys.executable, "-c", code], cwd=folder, check=True, stdout=subprocess.PIPE
            ).stdout
        )
        - start
    )


def _medians(
    settings: dict[str, tuple[Any, ...]], folder: Path, seconds: float
) -> dict[str, dict[str, float]]:
    rounds = [
        {name: _in_a_child(folder, "_serve", *each, seconds) for name, each in settings.items()}
        for _ in range(3)
    ]
    return {
        name: {figure: statistics.median(each[name][figure] for each in rounds) for figure in rounds[0][name]}
        for name in settings
    }


def _report(folder: Path, seconds: float) -> None:
    starts = [[_cold_start(folder, runtime) for runtime in RUNTIMES] for _ in range(31)][1:]
    for runtime, times in zip(RUNTIMES, zip(*starts, strict=True), strict=True):
        print(
            f"process start to first result, {runtime}: {1e3 * statistics.median(times):.0f} ms", flush=True
        )
    private = _in_a_child(folder, "_three_loads")["private"]
    print(f"a process with three loads of a 201 MB model: {private:.0f} MiB private", flush=True)
    one, two = _medians({"one": ("fxkiln", 1, 1), "two": ("fxkiln", 1, 2)}, folder, seconds).values()
    gain = two["rate"] / one["rate"]
    print(f"threads=1: one caller {one['rate']:.1f} calls/s, two {two['rate']:.1f}: {gain:.2f} times")
    settings = {f"{r}, threads={t or 'all'}": (r, t, _CALLERS) for t in (None, 1) for r in RUNTIMES}
    for name, found in _medians(settings, folder, seconds).items():
        figures = (
            f"{found['rate']:.1f} calls/s, {found['cpu']:.1f} CPU ms a call, {found['peak']:.0f} MiB at most"
        )
        print(f"{_CALLERS} callers, {min(_LENGTHS)} to {max(_LENGTHS)} tokens, {name}: {figures}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each of three rounds (default: 3)")
    parser.add_argument("--folder", type=Path, help="keeps the models, for another run of the same code")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        function, *arguments = json.loads(options.child)
        print(json.dumps(globals()[function](*([Path()] if function == "_build" else arguments))))
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if not (folder / "large.vmfb.packed").exists():
            _in_a_child(folder, "_build")
        _report(folder, options.seconds)


if __name__ == "__main__":
    main()
