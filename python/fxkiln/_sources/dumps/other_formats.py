"""Recognises the files that are given in place of a dump, to say what each is and what to give instead.

This comes before the search for graphs, since some of them quote FX code in their metadata.
"""

import re

from ..._base.errors import ReadError

_SOURCES = (
    "Give the PyTorch model itself: a .pt2 file from torch.export.save, "
    "the text of print(torch.export.export(...)), or file.py:factory"
)
_FORMATS = {
    rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]|(?:<\s*+)?ir_version: ?\d": (
        f"an ONNX model, and fxkiln reads PyTorch's graphs only. {_SOURCES}"
    ),
    rb"PK\x03\x04": (
        f"a zip archive, as torch.save and torch.jit.save write, that holds no exported program. {_SOURCES}"
    ),
    rb".{4}\0{4}\{\"": "a safetensors file, which holds weights but no graph. Give it with --weights",
    rb"GGUF": f"a GGUF file, which holds weights but no graph. {_SOURCES}",
    rb".{4}TFL3": f"a TensorFlow Lite model, and fxkiln reads PyTorch's graphs only. {_SOURCES}",
    rb".{4}ET\d\d.{0,8}\0": f"an ExecuTorch program, which is already compiled. {_SOURCES}",
    rb"\x93NUMPY": "a NumPy array, which holds no graph",
    rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh\d1AY": "compressed data; decompress it first",
    rb"ML\xefR": "MLIR bytecode; convert it to text first",
    rb"\x80[\x02-\x05]": f"a pickle, which is never loaded. {_SOURCES}",
}


def refuse_other_formats(data: bytes) -> None:
    for start, description in _FORMATS.items():
        if re.match(start, data[:64], re.DOTALL):
            raise ReadError(f"this is not a graph dump but {description}", line=1)
