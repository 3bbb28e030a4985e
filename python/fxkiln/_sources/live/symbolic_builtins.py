"""An `int` and a `len` that keep a size dynamic. Python's own must return a plain number, which fixes it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

Namespace = dict[str, Any]


class _LikeInt(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        is_symbolic = len(args) == 1 and isinstance(args[0], torch.SymInt | torch.SymFloat)
        return torch.sym_int(args[0]) if is_symbolic else int(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int | torch.SymInt)


class _Int(int, metaclass=_LikeInt):
    pass


def _len(value: Any) -> Any:
    return value.shape[0] if isinstance(value, torch.Tensor) and value.dim() else len(value)


BUILTINS = {"int": _Int, "len": _len}


@contextlib.contextmanager
def shadowing_builtins(namespaces: Iterable[Namespace]) -> Iterator[None]:
    """The code can tell, as with `type(n) is int`, so compare a trace under this with one without."""
    added = [(space, name) for space in namespaces for name in BUILTINS if name not in space]
    for space, name in added:
        space[name] = BUILTINS[name]
    try:
        yield
    finally:
        for space, name in added:
            space.pop(name, None)
