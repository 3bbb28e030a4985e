"""What a rule may ask of the running trace."""

from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode_temporarily

from .aliasing import is_view
from .bounds import Budget
from .recorder import Recorder
from .scalars import DataScalars


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item)
    else:
        yield value


@dataclass
class Draws:
    """The random state, and the draws that have been made from it."""

    state: Tensor | None = None
    count: int = 0
    # By the count before it, the dtype of each uniform draw. A replay in wider types must keep to these.
    dtypes: dict[int, torch.dtype] = field(default_factory=dict)


class TraceState(TorchDispatchMode):
    def __init__(self, recorder: Recorder, budget: Budget) -> None:
        super().__init__()
        self.recorder = recorder
        self.budget = budget
        self.scalars = DataScalars(recorder)
        self.draws = Draws()
        self.inputs: set[int] = set()
        # By id, each complex tensor and the real one that holds its parts.
        self.pairs: dict[int, tuple[Tensor, Tensor]] = {}

    def infer(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """The fake result of a call, which is not recorded."""
        with _pop_mode_temporarily():
            result = op(*args, **kwargs)
        for part in leaves(result):
            if isinstance(part, fake_tensor.FakeTensor):
                part.constant = None  # It would go stale at the first write.
        return result

    def emit(self, op: Any, *args: Any, **kwargs: Any) -> Any:
        """Records a call of a primitive, bypassing its rule."""
        result = self.infer(op, *args, **kwargs)
        if is_view(op):
            return self.recorder.bind_view(result, args[0], op, args[1:])
        return self.recorder.record(op, args, kwargs, result)

    def copy(self, tensor: Tensor, strides: Any = None) -> Tensor:
        """The value of `tensor` in new memory. It costs no node."""
        blank = self.recorder.blank(tensor.shape, tensor.dtype, strides)
        source = self.recorder.value(tensor)
        self.recorder.bind(blank, self.recorder.read(tensor))
        if source.parent is None:
            self.recorder.value(blank).storage.constant = source.storage.constant
        return blank


ACTIVE: ContextVar[TraceState] = ContextVar("tracer")
DRAWS: ContextVar[Draws] = ContextVar("draws")


def tracer() -> TraceState:
    return ACTIVE.get()
