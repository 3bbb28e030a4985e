"""Type annotations as PyTorch prints them: f32[2, s0][s0, 1]cuda:0 and Sym(s0)."""

import hashlib
import math
import re
from functools import lru_cache

from ..._base.errors import ReadError
from ..._base.signature import Size
from . import brackets, limits
from .program import Integer, Shaped, Type
from .sizes import parse_size

_TENSOR = re.compile(r"((?:bf|[fiucb])\d\w*+)\[([^\[\]]*+)\]\s*+(?:\[([^\[\]]*+)\])?[\w:]*+")
_INTEGERS = ("int", "torch.SymInt", "SymInt")


@lru_cache(maxsize=4096)
def parse_annotation(text: str) -> Type | None:
    """None for what says nothing of use, such as torch.Tensor."""
    text = text.strip().strip("\"'").strip()
    if text in _INTEGERS:
        return Integer()
    if text.startswith("Sym(") and text.endswith(")"):
        size = parse_size(text[4:-1])
        return None if size is None or re.search(r"\bzu?f\d", str(size)) else Integer(size)
    match = _TENSOR.fullmatch(text)
    if match is None:
        return None
    shape = tuple(opaque_size(size) for size in brackets.split(match[2], ","))
    strides = [parse_size(stride) for stride in brackets.split(match[3] or "", ",")]
    known = tuple(stride for stride in strides if stride is not None)
    return Shaped(
        "bool" if match[1] == "b8" else match[1], shape, known if len(known) == len(shape) else None
    )


def opaque_size(text: str) -> Size:
    """A size; one that a signature cannot spell becomes a symbol named after its text."""
    size = parse_size(text)
    if size is None:
        return "size_" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]
    return size


def check_shape(name: str, shape: tuple[Size, ...], line: int | None) -> None:
    static = [size for size in shape if isinstance(size, int)]
    if len(shape) > limits.RANK:
        raise ReadError(f"{name} has more than {limits.RANK} dimensions, which is the limit", line=line)
    if any(size < 0 for size in static):
        raise ReadError(f"{name} has a negative size", line=line)
    if math.prod(max(size, 1) for size in static) > limits.TENSOR_ELEMENTS:
        raise ReadError(
            f"{name} has more than {limits.TENSOR_ELEMENTS:,} elements, which is the limit", line=line
        )
