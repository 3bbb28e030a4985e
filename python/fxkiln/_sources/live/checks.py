"""Turns a model's checks of tensor values, such as `assert not x.isnan().any()`, into guards at run time.

When the model asks for a truth value that no trace can know, it is traced with each answer. If one of them
makes it raise, the trace goes on with the other, and each call checks that. If neither does, it is a branch,
and is refused.
"""

import contextlib
import dis
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, statically_known_true

from ..._base.errors import CaptureError
from .failures import LIBRARIES

aten = torch.ops.aten
Result = TypeVar("Result")
# The code and the instruction of each of the model's frames.
Site = tuple[tuple[Any, int], ...]

# The parts of PyTorch that are a model's code, and not the tracer's.
_MODEL_CODE = tuple(
    str(Path(LIBRARIES[0], name)) for name in ("nn", "distributions", "functional.py", "__init__.py")
)
_LONGEST_MESSAGE = 200


@dataclass
class _Undecided(BaseException):
    """Not an Exception, which the model might catch."""

    site: Site


class Checks:
    def __init__(self) -> None:
        # For each check, the answer that passes it, and what the other raises.
        self._passing: dict[Site, tuple[bool, str]] = {}
        self._trying: dict[Site, bool] = {}
        self._branches: set[Site] = set()
        self._passed: set[Site] = set()

    def settled(self, trace: Callable[[], Result]) -> Result:
        """The result of `trace`, which runs the model under `guarding`, once its checks are known."""
        undecided = None
        while True:
            if undecided is None:
                try:
                    return trace()
                except _Undecided as stop:
                    undecided = stop.site
            undecided = self._settle(trace, undecided)

    def _settle(self, trace: Callable[[], Any], site: Site) -> Site | None:
        """Returns the next site that needs it, if the traces came to one."""
        endings = {answer: self._ending(trace, site, answer) for answer in (False, True)}
        raised = {answer: error for answer, end in endings.items() if (error := _raised_by_model(end))}
        if len(raised) == 2:
            # The check's own exception is the one that is raised nearest to it.
            del raised[max(raised, key=lambda answer: _distance(raised[answer], site))]
        if not raised:
            self._branches.add(site)
            return None
        ((failing, error),) = raised.items()
        self._passing[site] = not failing, _message(error)
        following = endings[not failing]
        return following.site if isinstance(following, _Undecided) and following.site != site else None

    def _ending(self, trace: Callable[[], Any], site: Site, answer: bool) -> BaseException | None:
        self._trying = {site: answer}
        try:
            trace()
        except (_Undecided, CaptureError) as ending:
            return ending
        finally:
            self._trying = {}
        return None

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        """For the `with` statement round a call of the model."""
        outermost, self._passed = sys._getframe(2), set()
        plain_number, plain_tensor = torch.SymBool.__bool__, torch.Tensor.__bool__

        def answer(truth: Any) -> bool | None:
            site = _site(sys._getframe(2), outermost)
            is_open = site and site not in self._branches and get_proxy_mode() is not None
            return self._answer(site, truth) if is_open else None

        def of_number(truth: Any) -> bool:
            try:
                return plain_number(truth)
            except GuardOnDataDependentSymNode:
                if (assumed := answer(truth)) is None:
                    raise
                return assumed

        def of_tensor(tensor: Any) -> bool:
            is_unknown = tensor.constant is None and statically_known_true(tensor.numel() == 1)
            assumed = answer(tensor) if is_unknown else None
            return plain_tensor(tensor) if assumed is None else assumed

        with (
            mock.patch.object(torch.SymBool, "__bool__", of_number),
            mock.patch.object(FakeTensor, "__bool__", of_tensor),
        ):
            yield

    def _answer(self, site: Site, truth: Any) -> bool:
        if site in self._trying:
            # Only once, or a loop that waits for the other answer would never end.
            return self._trying.pop(site)
        if site not in self._passing:
            raise _Undecided(site)
        answer, raised = self._passing[site]
        # The exception was seen only the first time round, and its text may say which time that was.
        message = f"the model's check fails ({'a later one like ' * (site in self._passed)}{raised})"
        self._passed.add(site)
        tensor = truth if isinstance(truth, torch.Tensor) else aten.scalar_tensor(truth, dtype=torch.bool)
        aten._assert_async.msg(tensor.bool() if answer else tensor.logical_not(), message)
        return answer


def _is_model_code(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(_MODEL_CODE) or not file.startswith(LIBRARIES)


def _site(frame: FrameType, outermost: FrameType) -> Site:
    """Empty if it is the tracer that asks."""
    if not _is_model_code(frame):
        return ()
    site: list[tuple[Any, int]] = []
    for each, _ in traceback.walk_stack(frame):
        if each is outermost:
            break
        site.append((each.f_code, each.f_lasti))
    if frame.f_code.co_filename.startswith(LIBRARIES):  # A distribution checks each parameter in one line.
        site.append((frame.f_locals.get("param"), 0))
    return tuple(site)


def _innermost(error: BaseException) -> Any:
    entry: Any = error.__traceback__
    while entry.tb_next is not None:
        entry = entry.tb_next
    return entry


def _raised_by_model(ending: BaseException | None) -> BaseException | None:
    """The exception that ended a trace, if it came from the model's own `raise` or `assert`."""
    if ending is None or (error := ending.__cause__) is None:
        return None
    entry = _innermost(error)
    is_deliberate = dis.opname[entry.tb_frame.f_code.co_code[entry.tb_lasti]] == "RAISE_VARARGS"
    is_own = _is_model_code(entry.tb_frame) and not isinstance(error, GuardOnDataDependentSymNode)
    return error if is_deliberate and is_own else None


def _distance(error: BaseException, site: Site) -> tuple[int, int]:
    """How many frames out from `site` the exception's path leaves it, and how far along in that one."""
    reached, entry = {}, error.__traceback__
    while entry is not None:
        reached[entry.tb_frame.f_code], entry = entry.tb_lasti, entry.tb_next
    for depth, (code, instruction) in enumerate(site):
        if code in reached:
            return depth, abs(reached[code] - instruction)
    return len(site), 0


def _message(error: BaseException) -> str:
    """The exception's text, up to where it would have shown values."""
    text = str(error).partition("\n")[0].partition("FakeTensor")[0][:_LONGEST_MESSAGE].rstrip(" :(")
    if not text or text.startswith("assert "):
        text = traceback.extract_tb(error.__traceback__)[-1].line or ""
    return f"{type(error).__name__}: {text}"
