"""Exports a call with dynamic sizes, and finds out whether the trace also holds where one of them is 1.

Models and PyTorch's own kernels often ask whether a size is 1 and then do the same either way. The
question alone would bar batches of one. So such a size is traced again at 1, and allowed if nothing differs.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.export import Dim

from ..._base.errors import CallError, CaptureError
from ..._base.signature import Signature, Size
from ..._base.sizes import evaluate
from .call import Call
from .exported import DynamicSizes
from .fingerprints import fingerprint
from .flat_model import Dimensions, Export, export, label_of

# A leaf's position and an axis of it, or None for an integer.
Place = tuple[int, int | None]


def _size_at(leaves: Any, place: Place) -> Any:
    index, axis = place
    return leaves[index] if axis is None else leaves[index].shape[axis]


def _resized(leaves: Any, sizes: Mapping[Place, int]) -> list[Any]:
    """Tracing reads no values, so the new tensors hold none."""
    result = list(leaves)
    for (index, axis), size in sizes.items():
        leaf = result[index]
        result[index] = (
            size if axis is None else leaf.new_empty(*leaf.shape[:axis], size, *leaf.shape[axis + 1 :])
        )
    return result


def _holds(constraint: str, values: Mapping[str, int]) -> bool:
    try:
        return bool(evaluate(constraint, values))
    except CallError:
        return False


class DynamicCall:
    """`shapes` has, per leaf, a tensor's shape, an integer's value, or nothing for a constant."""

    def __init__(self, model: Any, call: Call, dimensions: Dimensions) -> None:
        self._model, self._call, self.dimensions = model, call, dimensions
        self._dims = {
            (index, axis): dim for index, dims in enumerate(dimensions) for axis, dim in dims.items()
        }
        self.leaves = _resized(call.leaves, dict(self._examples_without_ones()))
        self.exported = export(model, call, self.leaves, dimensions)
        self.sizes = DynamicSizes()
        self._texts: dict[Place, Size] = {}
        for place, dim in self._dims.items():
            example, traced = _size_at(self.leaves, place), _size_at(self.exported.traced, place)
            self._texts[place] = self.sizes.declared(dim, example, traced, least=0 if place[1] is None else 1)
        self.sizes.add_guards()
        self.shapes = [self._shape(index, leaf) for index, leaf in enumerate(self.leaves)]
        for symbol in self.sizes.symbols.values():
            if symbol.minimum <= 1 and symbol.example != 1:
                self._allow_one(symbol.name)

    def _examples_without_ones(self) -> Iterator[tuple[Place, int]]:
        """A trace at size 1 would take broadcasting for granted. AUTO leaves that choice to the example."""
        for place, dim in self._dims.items():
            root, size = getattr(dim, "root", dim), _size_at(self._call.leaves, place)
            scaled = (lambda value: value) if root is dim else dim.fn
            ones = (0, scaled(1)) if place[1] is None else (scaled(1),)
            if size in ones and dim != Dim.AUTO and root.max != 1:
                yield place, scaled(2)

    def _shape(self, index: int, leaf: Any) -> list[Size]:
        if isinstance(leaf, Tensor):
            return [self._texts.get((index, axis), size) for axis, size in enumerate(leaf.shape)]
        return [self._texts[index, None]] if self.dimensions[index] else []

    def _allow_one(self, name: str) -> None:
        traced = {place: str(_size_at(self.exported.traced, place)) for place in self._texts}
        equated = {traced[place] for place, text in self._texts.items() if text == name}
        ones = {name} | {text for place, text in self._texts.items() if traced[place] in equated}
        values = {s.name: 1 if s.name in ones else s.example or 1 for s in self.sizes.symbols.values()}
        broken = [text for text in self.sizes.constraints if not _holds(text, values)]
        if not broken or (probe := self._export_at(values)) is None:
            return
        sizes = {symbol: evaluate(text, values) for symbol, text in self.sizes.texts.items()}
        if fingerprint(self.exported.program, sizes=sizes) != fingerprint(probe.program):
            return
        at_one = DynamicSizes()
        for place, text in self._texts.items():
            if isinstance(size := _size_at(probe.traced, place), torch.SymInt) or text not in ones:
                at_one.note(str(text), size)
        at_one.add_guards()
        kept = [f"{name} == 1 or ({text})" if text in broken else text for text in self.sizes.constraints]
        self.sizes.constraints = kept + [f"{name} != 1 or ({t})" for t in at_one.constraints if t not in kept]

    def _export_at(self, values: Mapping[str, int]) -> Export | None:
        """With the sizes that differ from the example's made static."""
        sizes = {place: evaluate(text, values) for place, text in self._texts.items()}
        changed = {place: size for place, size in sizes.items() if size != _size_at(self.leaves, place)}
        dimensions = [
            {axis: Dim.AUTO if (index, axis) in changed else dim for axis, dim in dims.items()}
            for index, dims in enumerate(self.dimensions)
        ]
        for index, axis in changed:
            if axis is not None:
                del dimensions[index][axis]
        try:
            return export(self._model, self._call, _resized(self.leaves, changed), dimensions)
        except CaptureError:
            return None

    def check(self, signature: Signature) -> None:
        """Raises if a size that was declared dynamic has turned out to be fixed."""
        for (index, axis), dim in self._dims.items():
            spec = signature.inputs[index]
            size = spec.value if spec.type is None else spec.type.shape[axis or 0]
            if isinstance(size, int) and dim != Dim.AUTO and (dim.max is None or dim.min != dim.max):
                place = spec.name if axis is None else f"{spec.name}.shape[{axis}]"
                raise CaptureError(
                    f"{place} is declared dynamic, but the trace of {label_of(self._model)} holds only "
                    f"where it is {size}\n  try: leave it out of dynamic_shapes, or give it Dim.AUTO"
                )
