"""Measures what `precision` costs two pretrained models, and the room that it saves.

    python benchmarks/accuracy.py [minilm] [smollm2] [--text FILE]      downloads about 350 MB the first time

Exits with status 1 if a figure is past its limit.
"""

import argparse
import copy
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers as hf
from torch import Tensor, nn

import fxkiln

TOKENS = 384
Figure = tuple[str, float, float | None]  # What it is, its value, and the most that it may be.

_RUN_ALONE = """
import sys, numpy, fxkiln
from fxkiln._base import machine
fxkiln.load(sys.argv[1])(numpy.ones((1, 8), numpy.int64))
print(machine.peak_resident_bytes())
"""


class _Output(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(ids)[0]  # type: ignore[no-any-return]


def _graph(model: nn.Module, ids: Tensor) -> fxkiln.Graph:
    return fxkiln.capture(model, (ids,), dynamic_shapes=({1: torch.export.Dim("length", max=512)},))


def minilm(text: str) -> Iterator[Figure]:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = (
        _Output(hf.AutoModel.from_pretrained(name)).eval(),
        hf.AutoTokenizer.from_pretrained(name),
    )
    sentences = [torch.tensor([tokenizer(each).input_ids[:512]]) for each in re.split(r"(?<=\.) ", text)[:40]]
    graph = _graph(model, sentences[0])
    for precision, limit in (("bf16", 0.002), ("int8", 0.002), ("int4", None)):
        run = fxkiln.compile(graph, precision=precision)
        least = min(torch.cosine_similarity(run(ids).mean(1), model(ids).mean(1)).item() for ids in sentences)
        yield f"MiniLM {precision}: 1 - the least cosine of {len(sentences)} sentences", 1 - least, limit


def _in_q8_0(values: Tensor) -> Tensor:
    groups = values.unflatten(-1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / scales).nan_to_num().round() * scales.half()).flatten(-2)


def _in_q4_0(values: Tensor) -> Tensor:
    groups = values.unflatten(-1, (-1, 32))
    scales = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    return (((groups / scales).nan_to_num() + 0.5).floor().clamp(max=7) * scales.half()).flatten(-2)


def _as_llama_cpp(model: nn.Module) -> nn.Module:
    """In eager, with the roundings of llama.cpp's Q4_0, whose tied embedding and activations are Q8_0."""
    model = copy.deepcopy(model)
    (table,) = [part.weight for part in model.modules() if isinstance(part, nn.Embedding)]
    for part in model.modules():
        if isinstance(part, nn.Linear):
            part.weight.copy_((_in_q8_0 if part.weight is table else _in_q4_0)(part.weight))
            part.register_forward_pre_hook(lambda _, inputs: _in_q8_0(inputs[0]))
    return model


def smollm2(text: str) -> Iterator[Figure]:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = _Output(
        hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, use_cache=False)
    ).eval()
    ids = torch.tensor([hf.AutoTokenizer.from_pretrained(name)(text).input_ids[:TOKENS]])
    want, parameters = model(ids)[0].log_softmax(-1), sum(each.numel() for each in model.parameters())

    def divergence(logits: Tensor) -> float:
        return nn.functional.kl_div(
            logits[0].log_softmax(-1), want, reduction="batchmean", log_target=True
        ).item()

    of_q4_0 = divergence(_as_llama_cpp(model)(ids))
    yield "SmolLM2 Q4_0, simulated: KL divergence", of_q4_0, None
    graph = _graph(model, ids)
    for precision, most, bits in (("int8", 0.012, 9), ("int4", of_q4_0, 5.7)):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.vmfb")
            graph.lower(precision=precision).compile().save(path)
            size = sum(file.stat().st_size for file in Path(folder).iterdir())
            peak = int(subprocess.check_output([sys.executable, "-c", _RUN_ALONE, path]))
            yield f"SmolLM2 {precision}: KL divergence", divergence(fxkiln.load(path)(ids)), most
        yield f"SmolLM2 {precision}: bits a parameter", 8 * size / parameters, bits
        yield f"SmolLM2 {precision}: peak MiB of a process, beyond its files", (peak - size) / 2**20, 100


def main() -> int:
    models = {"minilm": minilm, "smollm2": smollm2}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", metavar="MODEL", help=" or ".join(models))
    parser.add_argument("--text", type=Path, help="by default, the Python reference on objects and types")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - models.keys():
        parser.error(f"there is no model {', '.join(unknown)}")
    text = " ".join((arguments.text.read_text() if arguments.text else topics["objects"]).split())
    failed = False
    with torch.no_grad():
        for name in arguments.models or models:
            for label, value, limit in models[name](text):
                print(
                    f"{label}: {value:.3g}" + ("" if limit is None else f" (limit {limit:.3g})"), flush=True
                )
                failed |= limit is not None and not value <= limit
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
