"""Has MLIR parse a module in a child process, and holds what comes back."""

import base64
import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ...._base.errors import ReadError
from ...._graph.specs import DTYPES
from ..annotations import check_shape
from ..dtypes import respell_dtype
from ..program import Attribute, Shaped, truncated
from .blocks import Module

_TENSOR_TYPE = re.compile(r"(?:!torch\.)?v?tensor<\[([\d?,]*+)\],(\w++)>|tensor<((?:(?:\d++|\?)x)*+)(\w++)>")
_SECONDS, _SECONDS_PER_MEGABYTE = 120, 5
_RESOURCE_ALIGNMENT_BYTES = 4


@dataclass(frozen=True)
class Argument:
    number: int
    type: str
    name: str


@dataclass(frozen=True)
class Block:
    arguments: list[Argument]
    ops: list["Op"]


@dataclass(frozen=True)
class Op:
    name: str
    line: int
    label: str
    operands: list[int]
    results: list[int]
    types: list[str]
    attributes: dict[str, Any]
    blocks: list[Block]


def parse_module(module: Module) -> Block:
    if module.error:
        raise module.error
    texts = module.respelled()
    reply = run_parser("\n".join(texts).encode(errors="replace"), module.line)

    def number(line: int) -> int:
        return module.lines[min(line, len(texts)) - 1].number if line else module.line

    def value_name(line: int, column: int, fallback: str) -> str:
        name = (
            re.compile(r"\s*+%([\w.$-]++)").match(texts[line - 1], column - 1)
            if 0 < line <= len(texts)
            else None
        )
        return name[1] if name else fallback

    def block(described: dict[str, Any]) -> Block:
        arguments = [
            Argument(value, type_, value_name(line, column, f"arg{index}"))
            for index, (value, type_, line, column) in enumerate(described["arguments"])
        ]
        ops = [
            Op(name, number(line), value_name(line, 1, "op"), *rest, list(map(block, blocks)))  # type: ignore[call-arg, misc]
            for name, line, *rest, blocks in described["ops"]
        ]
        return Block(arguments, ops)

    if "error" in reply:
        if "undeclared SSA value" in reply["error"]:
            raise truncated("a value is used but never defined", number(reply["line"]))
        raise ReadError(f"cannot parse the MLIR: {reply['error'][:300]}", line=number(reply["line"]))
    return block(reply["block"])


def run_parser(text: bytes, line: int) -> dict[str, Any]:
    command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
    seconds = _SECONDS + _SECONDS_PER_MEGABYTE * len(text) / 2**20
    try:
        child = subprocess.run(command, input=text, capture_output=True, timeout=seconds, check=False)
    except subprocess.TimeoutExpired:
        raise ReadError("MLIR's parser did not finish with this module", line=line) from None
    if child.returncode != 0:
        said = child.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
        raise ReadError(
            f"MLIR's parser crashed on this module (status {child.returncode}) {said}".strip(), line=line
        )
    reply: dict[str, Any] = json.loads(child.stdout)
    return reply


def tensor_type(text: str, stem: str) -> Shaped | None:
    """Each `?` becomes a symbol named after `stem` and its axis."""
    match = _TENSOR_TYPE.fullmatch(text)
    if match is None:
        return None
    sizes = re.findall(r"\d++|\?", match[1] or match[3] or "")
    stem = re.sub(r"\W|^(?=\d)", "_", stem, flags=re.ASCII)
    shape = tuple(f"{stem}_{axis}" if size == "?" else int(size) for axis, size in enumerate(sizes))
    dtype = respell_dtype(match[2] or match[4])
    return Shaped(None if dtype == "unk" else dtype, shape)


def tensor_literal(elements: dict[str, Any], module: Module, line: int) -> tuple[str | None, Attribute]:
    """A literal's name, if it has one, and its type and whatever value the dump holds."""
    declared = Shaped(respell_dtype(elements["dtype"]), tuple(elements["shape"]))
    check_shape("this literal", declared.shape, line)
    text = elements.get("text", "")
    named = re.fullmatch(
        r'dense_resource<"?([^"]*?)"?>|#\w++\.parameter\.named<(?:"[^"]*+"::)?"([^"]*+)".*', text
    )
    name = named and (named[1] or named[2])
    attribute = Attribute(line, declared)
    dtype = DTYPES.get(declared.dtype or "")
    try:
        if dtype is None:
            pass
        elif "splat" in elements:
            attribute.value = _scalar(elements["splat"], dtype).expand(elements["shape"])
        elif "bytes" in elements:
            attribute.value = _from_bytes(base64.b64decode(elements["bytes"]), dtype, elements["shape"])
        elif text.startswith("dense<"):
            attribute.value = _from_text(text[6:-1], dtype, elements["shape"])
        elif name in module.resources:
            data, line = module.resources[name].text, module.resources[name].number
            attribute.value = _from_bytes(
                bytes.fromhex(data)[_RESOURCE_ALIGNMENT_BYTES:], dtype, elements["shape"]
            )
    except (ValueError, RuntimeError, OverflowError):
        raise ReadError("this tensor's data is cut short, or does not fit its type", line=line) from None
    return (None if name == "__elided__" else name), attribute


def _scalar(value: Any, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(value, dtype=torch.float64 if dtype.is_floating_point else torch.int64).to(dtype)


def _from_bytes(data: bytes, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    flat = torch.frombuffer(bytearray(data), dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(shape)


def _from_text(text: str, dtype: torch.dtype, shape: list[int]) -> torch.Tensor:
    """Booleans and bfloat16, whose bytes IREE 3.14's bindings do not give."""
    count = torch.Size(shape).numel()
    if text.startswith('"0x'):
        data = bytes.fromhex(text[3:-1])
        if dtype is torch.bool and len(data) != count:
            data = bytes(byte >> bit & 1 for byte in data for bit in range(8))[:count]
        return _from_bytes(data, dtype, shape)
    words = re.findall(r"[\w.+-]++", text)
    if dtype is torch.bool:
        return torch.tensor([word == "true" for word in words], dtype=dtype).reshape(shape)
    values = [
        _from_bytes(int(word, 16).to_bytes(2, "little"), dtype, []).item()
        if word.startswith("0x")
        else float(word)
        for word in words
    ]
    return torch.tensor(values, dtype=dtype).reshape(shape)
