"""Finds the Python objects in which a model could keep something from one call to the next."""

import contextlib
import dis
import functools
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from ..._decompose.symbols import SYMBOLIC_TYPES
from .failures import LIBRARIES

PLAIN = (type(None), bool, int, float, str, bytes)

_INSTALLED = (
    *LIBRARIES,
    *(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")),
)
# What these packages' objects hold belongs to the process, and must not be put back.
_OF_THE_PROCESS = frozenset({"_pytest", "asyncio", "concurrent", "fxkiln", "logging", "sympy", "threading"})
# A symbolic number leads to the tracer's own state.
_TRACED = (Tensor, *SYMBOLIC_TYPES)
# One installed library's object leads to the next, and in the end to everything.
_MOST_LIBRARY_OBJECTS_IN_A_ROW = 3
_MODULE_PARTS = frozenset({"_buffers", "_parameters", "_modules"})


def reachable(roots: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each object once, with its shortest path: through attributes, items, and the user's own code."""
    seen: dict[int, Any] = {}
    pending = deque((path, value, 0) for path, value in roots.items())
    while pending:
        path, value, distance = pending.popleft()
        kind = type(value)
        if id(value) in seen or issubclass(kind, _TRACED) or _package(kind) in _OF_THE_PROCESS:
            continue
        seen[id(value)] = value
        is_container = issubclass(kind, dict | list | tuple | deque | nn.Module)
        distance += not is_container and _package(kind) != "builtins" and not is_users(kind)
        if distance <= _MOST_LIBRARY_OBJECTS_IN_A_ROW:
            yield path, value
            pending += [(*part, distance) for part in _parts(path, value) if type(part[1]) not in PLAIN]


def joined(path: str, key: Any) -> str:
    if isinstance(key, str) and key in _MODULE_PARTS:
        return path
    return f"{path}.{key}" if path else str(key)


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def is_users(value: FunctionType | ModuleType | type) -> bool:
    """Whether it is defined outside the installed libraries, whose globals hold caches and registries."""
    if isinstance(value, FunctionType):
        return not _is_installed(value.__code__.co_filename)
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    if not isinstance(name, str):  # The type of Cython's types has a descriptor there.
        return False
    if name == "__main__":
        return True
    if name.partition(".")[0] in (*sys.stdlib_module_names, "fxkiln", "torch"):
        return False
    return not _is_installed(str(getattr(sys.modules.get(name), "__file__", "")))


def _is_installed(file: str) -> bool:
    """An environment may also see the packages of the system, of the user or of another environment."""
    return file.startswith((*_INSTALLED, "<frozen")) or "/site-packages/" in file or "/dist-packages/" in file


def attributes_of(value: Any) -> dict[str, Any]:
    """Those that a call could assign. No property or `__getattr__` is run to find them."""
    if isinstance(value, type | ModuleType):
        members = vars(value) if is_users(value) else {}
        return {name: member for name, member in members.items() if not name.startswith("__")}
    found: dict[str, Any] = {}
    for name in ("__dict__", *_slots(type(value))):
        try:
            member = object.__getattribute__(value, name)
        except AttributeError:
            continue
        found.update(member if name == "__dict__" else {name: member})
    return found


def _slots(kind: type) -> list[str]:
    classes = [vars(base) for base in kind.__mro__ if "__slots__" in vars(base)]
    return [n for members in classes for n, m in members.items() if isinstance(m, MemberDescriptorType)]


def variables_of(function: FunctionType) -> dict[str, Any]:
    """The variables outside a function that it names."""
    known = function.__globals__
    found = {name: known[name] for name in _global_names(function.__code__) if name in known}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # A cell that is still empty.
            found[name] = cell.cell_contents
    return found


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...]:
    own = [each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")]
    inner = [name for part in code.co_consts if isinstance(part, CodeType) for name in _global_names(part)]
    return (*own, *inner)


def _parts(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    kind = type(value)
    if issubclass(kind, dict):
        yield from ((joined(path, key), item) for key, item in list(dict.items(value)))
    elif issubclass(kind, list | tuple | deque):
        yield from ((joined(path, index), item) for index, item in enumerate(list(value)))
    elif kind is FunctionType and is_users(value):
        yield from variables_of(value).items()
        yield f"a default of {value.__name__}", (value.__defaults__, value.__kwdefaults__)
    elif kind is MethodType:
        yield from ((path, value.__self__), (path, value.__func__))
    elif kind is functools.partial:
        yield from ((path, value.func), (path, value.args), (path, value.keywords))
    elif kind in (staticmethod, classmethod, property):
        yield path, value.fget if kind is property else value.__func__
    elif issubclass(kind, type) and is_users(value):
        yield from ((base.__name__, base) for base in value.__bases__)
        yield path, vars(value).get("__call__")
    yield from ((joined(path, name), member) for name, member in attributes_of(value).items())
    yield kind.__name__, kind
