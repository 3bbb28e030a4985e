"""What a model does in Python while it is traced, which a compiled graph would not do again."""

import linecache
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import TorchFunctionMode

from ..._base.errors import CaptureError

LIBRARIES = tuple(os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__)))

_PLAIN = (bool, int, float, str)
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training", "_buffers", "_parameters"}
_DEEPEST = 4
_DATA: Any = Tensor.data


class Watcher(TorchFunctionMode):
    """Gives each operation the line that called it, and refuses `backward()`.

    Export's own locations name only functions called `forward`, and cost a whole traceback for each node.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.backward or func is torch.autograd.backward:
            raise CaptureError(
                "the model calls backward(), and a captured graph keeps neither gradients nor an optimiser's "
                "updates\n  try: fxkiln.compile_step(model, loss_fn, optimizer, batch)"
            )
        if torch.compiler.is_dynamo_compiling():  # As it is for the branches of a `cond`.
            return func(*args, **(kwargs or {}))
        # Export sees neither reads of .data nor assignments to it.
        if func == _DATA.__get__:
            func, args = Tensor.detach, args[:1]
        elif func == _DATA.__set__:
            if (args[0].shape, args[0].dtype) != (args[1].shape, args[1].dtype):
                raise CaptureError("the model assigns a tensor of another shape or dtype to .data")
            func = Tensor.copy_
        with fx.traceback.preserve_node_meta():
            fx.traceback.set_stack_trace([_calling_line()])
            return func(*args, **(kwargs or {}))


def _calling_line() -> str:
    """The innermost frame of the model's own code, as a traceback prints it."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(LIBRARIES):
        if frame.f_code.co_name == "run_traced":
            break  # The model is one of PyTorch's own.
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    return f'File "{file}", line {line}, in {frame.f_code.co_name}\n{linecache.getline(file, line)}'


class Attributes:
    """A snapshot of the plain attributes of a module, its children, and the objects that they hold."""

    def __init__(self, root: nn.Module) -> None:
        self._saved: dict[int, tuple[str, Any, Any]] = {}
        for name, module in root.named_modules():
            self._save(name, vars(module), 0)
        self._buffers = [
            (module._buffers, *item) for module in root.modules() for item in module._buffers.items()
        ]

    def store_buffers(self, results: Sequence[Any]) -> list[Any]:
        """Turns each assignment to a buffer into a write to it, and returns `results` out of harm's way."""
        writes = []
        for buffers, name, old in self._buffers:
            new = buffers.get(name)
            if old is None or new is None or new is old or old.dtype != new.dtype or old.dim() != new.dim():
                continue
            if all(statically_known_true(a == b) for a, b in zip(old.shape, new.shape, strict=True)):
                writes.append((old, new.clone()))
                buffers[name] = old
        if writes:
            results = [result.clone() if isinstance(result, Tensor) else result for result in results]
        for old, new in writes:
            old.copy_(new)
        return list(results)

    def _save(self, path: str, value: Any, depth: int) -> None:
        if id(value) in self._saved or depth > _DEEPEST or isinstance(value, Tensor) or callable(value):
            return
        if isinstance(value, dict | list | tuple):
            self._saved[id(value)] = (path, value, dict(value) if isinstance(value, dict) else list(value))
            for key, item in _entries(value).items():
                if not isinstance(item, _PLAIN) and key not in _MODULE_INTERNALS:
                    self._save(_joined(path, key), item, depth + 1)
        elif hasattr(value, "__dict__") and type(value).__module__ not in ("builtins", "logging"):
            self._save(path, vars(value), depth)

    def restore(self) -> list[str]:
        """Undoes every change since the snapshot, and names the attributes that had changed."""
        changed = []
        for path, container, saved in self._saved.values():
            before, after = _entries(saved), _entries(container)
            keys = [key for key in {**before, **after} if not _same(before.get(key), after.get(key))]
            changed += [_joined(path, key) for key in keys]
            if keys:
                container.clear()
                (container.update if isinstance(container, dict) else container.extend)(saved)
        return changed


def _entries(container: Any) -> Mapping[Any, Any]:
    return container if isinstance(container, dict) else dict(enumerate(container))


def _joined(path: str, key: Any) -> str:
    if key in ("_buffers", "_parameters"):
        return path
    return f"{path}.{key}" if path else str(key)


def _same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and isinstance(first, _PLAIN) and first == second)
