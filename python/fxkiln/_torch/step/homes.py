"""How a torch tensor stays equal to a part of a module's state.

On the CPU the two are the same memory. Elsewhere the tensor is watched: its first use copies the
value from the device, and the next step copies it back.
"""

import functools
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from ..._runtime.session import Session
from ..._runtime.tensors import to_torch

_WATCHER = "_fxkiln_home"
# Calls that neither read nor change a tensor's elements.
_HARMLESS_ATTRIBUTES = ("grad", "requires_grad", "shape", "dtype", "device", "ndim", "is_leaf", "grad_fn")
_HARMLESS = {
    *(getattr(Tensor, name).__get__ for name in (*_HARMLESS_ATTRIBUTES, "_version")),
    *(Tensor.grad.__set__, Tensor.size, Tensor.dim, Tensor.numel, Tensor.__hash__),  # type: ignore[union-attr]
}


class Home(Protocol):
    def holds(self, tensor: Any) -> bool:
        """Whether the state is still the value of `tensor`."""

    def adopt(self, tensor: Tensor) -> None:
        """Makes the state the value of `tensor` from now on."""


class _Part:
    """Some state, or one element of it."""

    def __init__(self, session: Session, name: str, index: int | None = None) -> None:
        self._session = session
        self._name = name
        self._index = index

    def _array(self) -> np.ndarray:
        with self._session.lock:
            array = self._session.view_one(self._name)
        return array if self._index is None else array[self._index, ...]


class Shared(_Part):
    _view: Tensor

    def holds(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and tensor.is_cpu and tensor.is_set_to(self._view)

    def adopt(self, tensor: Tensor) -> None:
        self._view = to_torch(self._array())
        tensor.data = self._view


class Copied(_Part):
    """For a tensor that steps only read, and whose memory may be part of another's."""

    _stamp: Any = None

    def holds(self, tensor: Any) -> bool:
        return isinstance(tensor, Tensor) and _stamp(tensor) == self._stamp

    def adopt(self, tensor: Tensor) -> None:
        self._stamp = _stamp(tensor)


def _stamp(tensor: Tensor) -> Any:
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version


class Watched(_Part):
    def holds(self, tensor: Any) -> bool:
        return getattr(tensor, _WATCHER, None) is self

    def adopt(self, tensor: Tensor) -> None:
        if not hasattr(tensor, _WATCHER):
            tensor.__class__ = _watched_class(type(tensor))
        setattr(tensor, _WATCHER, self)

    def release(self, tensor: Tensor) -> None:
        value = to_torch(self._array())
        delattr(tensor, _WATCHER)
        tensor.__class__ = type(tensor).__base__  # type: ignore[assignment]
        tensor.data.copy_(value)


def _released(value: Any) -> Any:
    if isinstance(value, list | tuple):
        for item in value:
            _released(item)
    elif isinstance(value, Tensor) and hasattr(value, _WATCHER):
        getattr(value, _WATCHER).release(value)
    return value


@functools.cache
def _watched_class(base: type) -> type:
    class Away(base):  # type: ignore[misc, valid-type]
        @classmethod
        def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            if func not in _HARMLESS:
                _released([args, list(kwargs.values())])
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)

        def __deepcopy__(self, memo: Any) -> Any:
            return _released(self).__deepcopy__(memo)

        def __reduce_ex__(self, protocol: Any) -> Any:
            return _released(self).__reduce_ex__(protocol)

    Away.__name__ = Away.__qualname__ = base.__name__
    return Away


def home_for(session: Session, tensor: Tensor, name: str, index: int | None = None) -> Home:
    shareable = session.device.is_host and tensor.is_cpu
    return (Shared if shareable else Watched)(session, name, index)
