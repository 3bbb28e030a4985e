"""The process that checks and times a bundle's entries. It writes one line of JSON for each job."""

import dataclasses
import json
import math
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from fxkiln._base.errors import DeviceError
from fxkiln._diagnose.against_eager import EagerCheck, arguments, copy_mutated
from fxkiln._diagnose.bench.subject import Subject, Workload, as_tensor
from fxkiln._diagnose.bench.timing import Contestant, interleave
from fxkiln._diagnose.compare import compare
from fxkiln._graph.sampling import RandomWeights, example_symbols, random_inputs
from fxkiln._runtime import trees
from fxkiln._runtime.module import load
from fxkiln._runtime.program import Program

from . import graphs

_SECONDS_EACH = 0.6


class _Entry:
    def __init__(self, directory: str, number: int, device: str) -> None:
        path = Path(directory, f"{number}.vmfb")
        self.graph = graphs.loads(path.with_suffix(".graph").read_bytes())
        self.signature = self.graph.signature
        self.specs = [spec for spec in self.signature.inputs if spec.kind != "constant"]
        self.samples = Program.read(path).manifest.samples["main"]
        drawn = [
            w.name for w in self.signature.weights if w.name not in self.graph.weights and w.role != "seed"
        ]
        self.weights = {**self.graph.weights, **RandomWeights(self.signature, self.samples, drawn)}
        self.module = load(path, device=device, weights=self.weights)
        self.shares_with_torch = device.startswith("cuda") and torch.cuda.is_available()

    def inputs(self, call: int = 0) -> list[Any]:
        """Each call of an entry whose sizes are free has other sizes too."""
        examples = example_symbols(self.signature)
        symbols = {name: size * (call + 1) + 3 * call for name, size in examples.items()} if call else None
        return random_inputs(self.signature, self.samples, symbols=symbols, seed=call)

    def on_device(self, inputs: Sequence[Any]) -> list[Any]:
        def moved(value: Any) -> Any:
            return (
                as_tensor(value).to(self.module.device)
                if self.shares_with_torch
                else self.module.to_device(value)
            )

        pairs = zip(self.specs, inputs, strict=True)
        return [moved(value) if spec.type and (spec.used or spec.mutated) else value for spec, value in pairs]

    def call(self, inputs: Sequence[Any]) -> list[Any]:
        return trees.flatten(self.signature.output_tree, self.module(*arguments(self.signature, inputs)))

    def check(self, calls: int) -> dict[str, Any]:
        against_eager = EagerCheck(self.graph, self.module, self.weights)
        comparisons = [each for call in range(calls) for each in against_eager(self.inputs(call))]
        if not any(weight.mutated for weight in self.signature.weights):
            comparisons += self._check_device_tensors(against_eager.tolerance)
        error = max((each.error for each in comparisons), default=0.0)
        problems = [str(each) for each in comparisons if not each.ok]
        outcome = {
            "ok": not problems,
            "error": error if math.isfinite(error) else None,
            "tolerance": against_eager.tolerance,
        }
        return outcome | ({"problem": "; ".join(problems[:3])} if problems else {})

    def _check_device_tensors(self, tolerance: float) -> list[Any]:
        """The call again, on device tensors. On CUDA, a busy stream is still writing them."""
        inputs = self.inputs()
        want, resident = self.call(copy_mutated(self.signature, inputs)), self.on_device(inputs)
        if not self.shares_with_torch:
            got = self.call(resident)
        else:
            torch.cuda.synchronize(self.module.device)
            with torch.cuda.stream(torch.cuda.Stream(self.module.device)):
                torch.cuda._sleep(10**7)
                got = self.call([value.clone() if torch.is_tensor(value) else value for value in resident])
        pairs = enumerate(zip(got, want, strict=True))
        return [
            compare(f"output {n} from device tensors", mine, theirs, tolerance) for n, (mine, theirs) in pairs
        ]

    def time(self, peers: Sequence[str]) -> dict[str, Any]:
        """Tensors stay on the device, and every call is waited for."""
        inputs = self.inputs()
        resident = arguments(self.signature, self.on_device(inputs))
        contestants = {"fxkiln": Contestant(lambda: self.module(*resident))}
        has_gpu = self.module.device != "cpu" and torch.cuda.is_available()
        place = self.module.device if self.shares_with_torch else "cuda" if has_gpu else "cpu"
        settings: dict[str, Callable[[Any], Any]] = {"eager": lambda model: model} if "eager" in peers else {}
        if "inductor" in peers:
            settings["inductor"] = lambda model: torch.compile(model, dynamic=False)
        if "inductor" in peers and has_gpu:
            settings["inductor with CUDA graphs"] = lambda model: torch.compile(
                model, dynamic=False, mode="reduce-overhead"
            )
        failed = {}
        torch.compiler.reset()
        for name, prepare in settings.items():
            try:
                contestants[name] = self._peer(inputs, place, prepare)
            except Exception as error:  # Whatever stops a peer is a finding, not the end of the check.
                failed[name] = _first_line(error)
        times = {name: t.median_seconds * 1e3 for name, t in interleave(contestants, _SECONDS_EACH).items()}
        return {"milliseconds": times, "peers_on": place, "torch": torch.__version__, "failed_peers": failed}

    def _peer(self, inputs: Sequence[Any], place: str, prepare: Callable[[Any], Any]) -> Contestant:
        from torch._inductor import config

        graph = dataclasses.replace(self.graph, original=graphs.moved_to(self.graph.original, place))
        subject = Subject(Workload(graph, inputs, self.weights), widen=False).to(place)
        model, tensors = prepare(subject), [tensor.to(place) for tensor in subject.fresh_inputs()]

        def call() -> None:
            model(*tensors)
            if place != "cpu":
                torch.cuda.synchronize(place)

        with config.patch(freezing=True):
            for _ in range(3):  # CUDA graphs are recorded on the second call.
                call()
        return Contestant(call)


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def _summary(outcome: dict[str, Any]) -> str:
    times = ", ".join(f"{name} {value:.3g} ms" for name, value in outcome.get("milliseconds", {}).items())
    return outcome.get("problem") or times or f"error {outcome['error']:.2g}"


def main(outcomes: str) -> None:
    settings = json.load(sys.stdin)
    torch.set_grad_enabled(False)
    # The comparison is in true f32 on both sides.
    torch.backends.cudnn.allow_tf32 = False
    for kind, number in settings["jobs"]:
        described, is_lost = settings["entries"][str(number)], False
        try:
            entry = _Entry(settings["directory"], number, settings["device"])
            calls = 1 if described["timed"] else 3
            outcome = entry.check(calls) if kind == "check" else entry.time(settings["peers"])
        except Exception as error:
            outcome, is_lost = {"problem": _first_line(error)}, isinstance(error, DeviceError | RuntimeError)
        with open(outcomes, "a") as file:
            print(json.dumps(outcome), file=file)
        print(f"{kind} {described['name']}: {_summary(outcome)}", flush=True)
        if is_lost:
            break
    # A failed device may hang or crash while it is closed, and every outcome is written by now.
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
