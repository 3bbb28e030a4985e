"""Says why a live model could not be traced, in terms of its own code and arguments."""

import contextlib
import itertools
import linecache
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType

import torch

from ..._base.errors import CaptureError, Error

LIBRARIES = tuple(f"{folder}{os.sep}" for folder in (Path(torch.__file__).parent, Path(__file__).parents[2]))

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_IN_EAGER = 'torch.compile(model, backend="fxkiln"), which runs that part in Python'
# What PyTorch 2.13 says, what it means for the model, and what helps.
_KNOWN = (
    (
        r"GuardOnDataDependentSymNode|DataDependentOutputException",
        "a decision or a size depends on tensor values",
        f"torch.where or torch.cond for a decision, or {_IN_EAGER}",
    ),
    (
        r"\.numpy\(\) is not supported|Cannot access data pointer",
        "it hands a tensor's values to code outside PyTorch, such as NumPy, or uses torch.func.grad or vjp",
        f"PyTorch's own operations, or {_IN_EAGER}",
    ),
)
# PyTorch goes on to advise on its own tools and settings.
_END_OF_CAUSE = re.compile(r"\n\s*\n|\n(?=Suggested fixes|The error above|For more|While executing)")
_LONGEST_CAUSE = 600


@contextlib.contextmanager
def explaining(label: str, names: Mapping[str, str] | None = None) -> Iterator[None]:
    """Turns any failure into a CaptureError. `names` has the user's word for each of the tracer's."""
    try:
        yield
    except CaptureError as error:
        what, mark, advice = str(error).partition("\n  try: ")
        if "\n  at " not in what:
            error.args = (what + place_of(error) + mark + advice,)
        raise
    except (Error, MemoryError):
        raise
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        known = ((meaning, f"\n  try: {advice}") for sign, meaning, advice in _KNOWN if re.search(sign, text))
        cause, advice = next(known, (_translated(text, names or {}), ""))
        raise CaptureError(f"PyTorch could not trace {label}: {cause}{place_of(error)}{advice}") from error


def _translated(text: str, names: Mapping[str, str]) -> str:
    text = _END_OF_CAUSE.split(text)[0]
    text = re.sub(r" For more information, run with \S+", "", text)
    if names:
        words = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        text = re.sub(rf"(?<!\w)({words})(?!\w)", lambda word: names[word[0]], text)
    return text if len(text) <= _LONGEST_CAUSE else f"{text[:_LONGEST_CAUSE]}..."


def place_of(error: BaseException | None) -> str:
    """The innermost line of the model's code, which may be in the exception that led to `error`."""
    while error is not None:
        if found := _innermost_own(reversed(list(traceback.walk_tb(error.__traceback__)))):
            return place_in(*found)
        error = error.__cause__ or error.__context__
    return ""


def running_frame() -> tuple[FrameType, int] | None:
    """The innermost frame of the model's code that is running now, and its line."""
    frames = traceback.walk_stack(None)
    return _innermost_own(itertools.takewhile(lambda pair: pair[0].f_code.co_name != "run_traced", frames))


def place_in(frame: FrameType, number: int) -> str:
    file = frame.f_code.co_filename
    line = linecache.getline(file, number).strip()
    return f"\n  at {file}:{number} in {frame.f_code.co_name}" + (f"\n      {line}" if line else "")


def _innermost_own(frames: Iterable[tuple[FrameType, int]]) -> tuple[FrameType, int] | None:
    for frame, number in frames:
        file = frame.f_code.co_filename
        is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
        if not (is_standard or file.startswith((*LIBRARIES, "<eval_with_key", "<string>", "<frozen"))):
            return frame, number
    return None
