"""The other ways to run a graph on the CPU, each with its best settings.

A peer's call returns the tensor outputs, then the new values of the mutated inputs. The compiler is imported
only where it is used, since ONNX Runtime is also timed on machines that lack it.
"""

import contextlib
import functools
import importlib
import io
import logging
import os
import sys
import uuid
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..._runtime.tensors import as_array, dense
from .plain import HOST_FLAGS, PlainModule, array_of
from .subject import Functional, Subject
from .timing import Contestant


def _iota(length: int, *, start: int, step: int, dtype: torch.dtype, **_: Any) -> torch.Tensor:
    return torch.arange(length, dtype=dtype) * step + start


def _missing_from_onnx() -> dict[Any, Callable[..., Any]]:
    """Common in dumps. Without these, the exporter would keep the two fastest peers out of the comparison."""
    from ..._decompose.rules.convolution import convolution_backward

    return {
        torch.ops.prims.iota.default: _iota,
        torch.ops.aten.convolution_backward.default: convolution_backward,
        # The translation in PyTorch 2.13's exporter does not broadcast.
        torch.ops.aten.copy.default: lambda target, source, *_: source.to(target.dtype).expand_as(target),
    }


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Exporters print and log a great deal, and standard output may have to hold JSON alone."""
    disabled = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled)


@contextlib.contextmanager
def _all_buffers_persistent(model: torch.nn.Module) -> Iterator[None]:
    """torch-mlir 20261001 cannot import any other kind."""
    hidden = {part: part._non_persistent_buffers_set for part in model.modules()}
    try:
        for part in hidden:
            part._non_persistent_buffers_set = set()
        yield
    finally:
        for part, names in hidden.items():
            part._non_persistent_buffers_set = names


def optional(name: str) -> Any:
    # Both runtimes would otherwise report their use over the network. OpenVINO falls back on a stub.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    try:
        return importlib.import_module(name)
    except ImportError as error:
        extra = "quantisers" if name == "nncf" else "bench"
        raise ImportError(f"{error.name} is not installed: install fxkiln with its {extra} extra") from error


class Peers:
    """Builds contestants for one subject. `directory` holds exported files while they are in use."""

    def __init__(self, subject: Subject, threads: int, directory: Path, stem: str = "") -> None:
        self.subject = subject
        self._stem = stem or uuid.uuid4().hex
        self.threads = threads
        self._directory = directory

    def builders(self, peer: str) -> dict[str, Callable[[], Contestant]]:
        """For each of a peer's settings, its label and how to set it up."""
        if peer == "iree":
            tuned = ("--iree-opt-level=O2", "--iree-opt-data-tiling")
            return {"defaults": self._iree, "O2, data tiling": functools.partial(self._iree, *tuned)}
        return {"": getattr(self, f"_{peer}")}

    def remedies(self, peer: str) -> dict[str, Callable[[], Contestant]]:
        """Settings that are worth trying only if the peer does not match eager with its usual ones."""
        if peer != "inductor":
            return {}
        # One of its patterns turns `add(x, mm(a, b), alpha=...)` into an addmm without the alpha.
        return {"no patterns": functools.partial(self._inductor, pattern_matcher=False)}

    def _in_torch(self, function: Callable[..., Any]) -> Contestant:
        inputs = self.subject.fresh_inputs()
        updated = [inputs[n] for n in self.subject.mutated]
        return Contestant(lambda: [*function(*inputs), *updated], lambda: self.subject.restore(inputs))

    def _eager(self) -> Contestant:
        return self._in_torch(self.subject.forward)

    def _inductor(self, **options: bool) -> Contestant:
        from torch._inductor import config

        with config.patch(freezing=True):
            contestant = self._in_torch(torch.compile(self.subject, dynamic=False, options={**options}))
            contestant.time_once()
        return contestant

    @functools.cached_property
    def _onnx(self) -> tuple[str, dict[str, Any]]:
        """The exported file, and its inputs by name."""
        inputs = self.subject.fresh_inputs()
        names = [f"input_{n}" for n in range(len(inputs))]

        def write(path: Path) -> None:
            optional("onnxscript")
            export = functools.partial(torch.onnx.export, f=str(path), input_names=names, verbose=False)
            try:
                export(Functional(self.subject), tuple(inputs))
            except torch.onnx.OnnxExporterError:
                program = torch.export.export(Functional(self.subject), tuple(inputs))
                export(program.run_decompositions(_missing_from_onnx()))

        arrays = {name: dense(as_array(tensor)) for name, tensor in zip(names, inputs, strict=True)}
        return str(self._converted(f"{self._stem}.onnx", write)), arrays

    def _converted(self, name: str, write: Callable[[Path], Any]) -> Path:
        path = self._directory / name
        if not (done := path.with_suffix(".done")).exists():
            write(path)
            done.touch()
        return path

    def _onnxruntime(self, converted: Path | None = None) -> Contestant:
        ort = optional("onnxruntime")
        ort.disable_telemetry_events()
        path, inputs = self._onnx
        options = ort.SessionOptions()
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.intra_op_num_threads = self.threads
        options.log_severity_level = 4
        session = ort.InferenceSession(converted or path, options, providers=["CPUExecutionProvider"])
        feed = {port.name: inputs[port.name] for port in session.get_inputs()}
        return Contestant(lambda: session.run(None, feed))

    def _openvino(self, converted: Path | None = None, precision: str = "f32") -> Contestant:
        openvino = optional("openvino")
        settings = {
            "PERFORMANCE_HINT": "LATENCY",
            "INFERENCE_PRECISION_HINT": precision,
            "INFERENCE_NUM_THREADS": self.threads,
        }
        model = openvino.Core().compile_model(converted or self._onnx[0], "CPU", settings)
        request, feed = model.create_infer_request(), self._feed(model)
        return Contestant(lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple())

    def _feed(self, model: Any) -> list[Any]:
        """The inputs of one of OpenVINO's models."""
        inputs = self._onnx[1]
        return [next(inputs[name] for name in port.get_names() if name in inputs) for port in model.inputs]

    @functools.cached_property
    def _torch_dialect(self) -> bytes:
        from torch_mlir import fx

        with _all_buffers_persistent(self.subject):
            program = torch.export.export(Functional(self.subject), tuple(self.subject.fresh_inputs()))
        bytecode = io.BytesIO()
        fx.export_and_import(program).operation.write_bytecode(bytecode)
        return bytecode.getvalue()

    def _iree(self, *flags: str) -> Contestant:
        from ..._compiler import driver

        module = PlainModule(
            driver.run_iree(self._torch_dialect, [*HOST_FLAGS, *flags], reproduce=False), self.threads
        )
        views = [module.upload(as_array(tensor)) for tensor in self.subject.fresh_inputs()]
        return Contestant(lambda: [array_of(view) for view in module.call("main", views)])
