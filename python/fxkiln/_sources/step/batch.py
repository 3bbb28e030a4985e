"""The example batch, and which of its sizes may vary."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from ..._base.errors import CaptureError
from ..._base.signature import Size, TensorType
from ..._decompose.symbols import Sizes
from ..._graph.specs import ConstantSpec, InputSpec, TensorSpec, dtype_name
from ..live.call import Call
from ..live.exported import DynamicSizes


def example_call(loss_fn: Any, model: Any, batch: Any) -> Call:
    """A tensor or a mapping is the loss function's one argument after the model."""
    return Call(partial(loss_fn, model), batch if isinstance(batch, list | tuple) else (batch,), {})


def batch_dimensions(call: Call) -> list[dict[int | None, Any]]:
    """The first dimension of the first tensor, and of every other that has the same size there."""
    leading = [leaf.shape[0] if isinstance(leaf, Tensor) and leaf.dim() else None for leaf in call.leaves]
    size = next((size for size in leading if size is not None), 0)
    dimension = Dim("batch")
    return [{0: dimension} if size and own == size else {} for own in leading]


class Batch:
    """One trace's view of the batch. Tracing adds to `sizes` whatever it assumes."""

    def __init__(self, call: Call, dynamic: Sequence[Mapping[int | None, Any]]) -> None:
        self.call = call
        declared = DynamicSizes()
        shapes = [
            list(_declared_shape(declared, name, leaf, dims))
            for name, leaf, dims in zip(call.names, call.leaves, dynamic, strict=True)
        ]
        symbols = list(declared.symbols.values())
        self.sizes = Sizes(symbols, {symbol.name: symbol.example or 1 for symbol in symbols})
        self._shapes = [[self.sizes.parse(size) for size in shape] for shape in shapes]

    @property
    def symbolic_types(self) -> list[tuple[list[Any], torch.dtype]]:
        pairs = zip(self._shapes, self.call.leaves, strict=True)
        return [(shape, leaf.dtype) for shape, leaf in pairs if isinstance(leaf, Tensor)]

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        given = iter(tensors)
        return self.call.arguments([next(given) if isinstance(x, Tensor) else x for x in self.call.leaves])

    def specs(self) -> list[InputSpec]:
        """Valid once the trace is over."""
        return [
            TensorSpec(name, TensorType(dtype_name(leaf.dtype), tuple(map(self.sizes.text, shape))))
            if isinstance(leaf, Tensor)
            else ConstantSpec(name, leaf)
            for name, leaf, shape in zip(self.call.names, self.call.leaves, self._shapes, strict=True)
        ]


def _declared_shape(
    declared: DynamicSizes, name: str, leaf: Any, dims: Mapping[int | None, Any]
) -> Iterator[Size]:
    if None in dims:
        raise CaptureError(f"{name} is a Python number, which is fixed when traced; pass a tensor to vary it")
    for axis, size in enumerate(leaf.shape if isinstance(leaf, Tensor) else ()):
        dim = dims.get(axis)
        if dim is not None and not hasattr(dim, "__name__"):
            dim = Dim(f"s{len(declared.symbols)}", min=dim.min, max=dim.max)
        yield size if dim is None else declared.declared(f"{name}.shape[{axis}]", dim, size, size, 1)
