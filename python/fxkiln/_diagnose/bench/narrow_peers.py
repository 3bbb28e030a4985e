"""The peers at a `precision`, each narrowed by its own tools.

Those that calibrate do so on the very inputs that they are then judged on, which is their best case.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from ..._base.encodings import GROUP
from .peers import Peers, optional
from .subject import Subject
from .timing import Contestant

Builders = dict[str, Callable[[], Contestant]]

PEERS_AT = {
    "bf16": ("eager", "inductor", "openvino"),
    "int8": ("onnxruntime", "openvino"),
    "int4": ("onnxruntime", "openvino"),
}
_PRODUCTS = ["MatMul", "Gemm", "Conv"]


class NarrowPeers(Peers):
    """A converted model that `directory` holds already is used as it is."""

    def __init__(self, subject: Subject, threads: int, directory: Path, precision: str) -> None:
        super().__init__(subject, threads, directory, stem="model")
        self._precision = precision

    def builders(self, peer: str) -> Builders:
        if peer not in PEERS_AT[self._precision]:
            return {"": self._absent}
        if peer in ("eager", "inductor"):
            return {"autocast": self._autocast(peer)}
        if self._precision == "bf16":
            return {"bf16": functools.partial(self._openvino, None, "bf16")}
        if peer == "onnxruntime":
            forms = {"dynamic": self._dynamic, "static": self._static}
            forms = forms if self._precision == "int8" else {"4-bit weights": self._four_bits}
            return {name: functools.partial(self._in_onnxruntime, make) for name, make in forms.items()}
        forms = {"NNCF": self._nncf} | ({"static": self._static} if self._precision == "int8" else {})
        return {
            f"{name}, rest in {rest}": functools.partial(self._in_openvino, make, rest)
            for name, make in forms.items()
            for rest in self._wider_types()
        }

    def remedies(self, peer: str) -> Builders:
        return {}

    def _absent(self) -> Contestant:
        raise NotImplementedError(f"it has no {self._precision} of its own")

    def _wider_types(self) -> list[str]:
        try:
            offered = optional("openvino").Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
        except ImportError:  # Setting the peer up says so.
            offered = []
        return ["f32", "bf16"] if "BF16" in offered else ["f32"]

    def _autocast(self, peer: str) -> Callable[[], Contestant]:
        def build() -> Contestant:
            with torch.autocast("cpu", torch.bfloat16):
                inner = self._inductor() if peer == "inductor" else self._eager()
            return Contestant(torch.autocast("cpu", torch.bfloat16)(inner.call), inner.reset)

        return build

    def _in_onnxruntime(self, make: Callable[[], Path]) -> Contestant:
        return self._onnxruntime(make())

    def _in_openvino(self, make: Callable[[], Path], rest: str) -> Contestant:
        return self._openvino(make(), rest)

    def _source(self) -> Any:
        model = optional("onnx").load(self._onnx[0])
        del model.graph.value_info[:]  # ONNX Runtime 1.32's quantiser trips over the exporter's shapes.
        return model

    def _dynamic(self) -> Path:
        def write(path: Path) -> None:
            # Its dynamic convolutions are slower than those in f32.
            optional("onnxruntime.quantization").quantize_dynamic(
                self._source(), path, op_types_to_quantize=["MatMul", "Gather"], per_channel=True
            )

        return self._converted("dynamic.onnx", write)

    def _static(self) -> Path:
        def write(path: Path) -> None:
            tools, model = optional("onnxruntime.quantization"), self._source()
            feeds = iter([{port.name: self._onnx[1][port.name] for port in model.graph.input}])
            tools.quantize_static(
                model,
                path,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                # Rounding a transformer's masks and norms too costs time, and may lose all accuracy.
                op_types_to_quantize=_PRODUCTS if _has_attention(model) else None,
                per_channel=True,
                activation_type=tools.QuantType.QUInt8,
            )

        return self._converted("static.onnx", write)

    def _four_bits(self) -> Path:
        def write(path: Path) -> None:
            tools = optional("onnxruntime.quantization.matmul_nbits_quantizer")
            # Level 4 rounds the activations to 8 bits.
            quantiser = tools.MatMulNBitsQuantizer(self._source(), block_size=GROUP, accuracy_level=4)
            quantiser.process()
            quantiser.model.save_model_to_file(str(path))

        return self._converted("four_bits.onnx", write)

    def _nncf(self) -> Path:
        def write(path: Path) -> None:
            openvino, nncf = optional("openvino"), optional("nncf")
            model = openvino.Core().read_model(self._onnx[0])
            if self._precision == "int4":
                options = nncf.AdvancedCompressionParameters(
                    group_size_fallback_mode=nncf.GroupSizeFallbackMode.IGNORE
                )
                mode = nncf.CompressWeightsMode.INT4_SYM
                model = nncf.compress_weights(model, mode=mode, group_size=GROUP, advanced_parameters=options)
            else:
                kind = nncf.ModelType.TRANSFORMER if _has_attention(self._source()) else None
                model = nncf.quantize(
                    model, nncf.Dataset([self._feed(model)]), subset_size=1, model_type=kind
                )
            openvino.save_model(model, path, compress_to_fp16=False)

        return self._converted(f"nncf_{self._precision}.xml", write)


def _has_attention(model: Any) -> bool:
    return any(node.op_type in ("Softmax", "Attention") for node in model.graph.node)
