"""Exports a call with dynamic sizes, and finds out whether the trace also holds at sizes that it set aside.

Models and PyTorch's own kernels often ask whether a size is 1, or the one that they were trained at, and then
compute the same either way. The question alone would bar that size. So it is traced again, and allowed if
nothing differs.
"""

import ast
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import Dim

from ..._base.errors import CallError, CaptureError
from ..._base.signature import Signature, Size
from ..._base.sizes import evaluate, parse, solve_partly, symbols_in
from .call import Call
from .exported import DynamicSizes
from .fingerprints import fingerprint
from .flat_model import Dimensions, Export, export, label_of

# A leaf's position and an axis of it, or None for an integer.
Place = tuple[int, int | None]

_LARGEST_SPECIAL_SIZE = 4096
_MOST_SPECIAL_SIZES = 3
_WIDEST_SHORTCUT = 32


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


def _singles_out(constraint: str, relation: type[ast.cmpop]) -> bool:
    """Whether it compares sizes with one number above 1, rather than asking what divides them."""
    match parse(constraint):
        case ast.Compare(ops=[op], comparators=[ast.Constant(value=int(number))]):
            return isinstance(op, relation) and number > 1 and "%" not in constraint
    return False


def _skewed(point: Mapping[str, int]) -> list[dict[str, int]]:
    """Oblongs that may have as many patches, or pixels, as the square `point`."""
    if len(point) != 2:
        return []
    (height, side), (width, _) = point.items()
    return [{height: side, width: side + 1}, {height: side // 2, width: side * 2}]


def trace_dynamically(model: Any, call: Call, dimensions: Dimensions) -> "DynamicCall":
    """Prefers a trace at another size if the example's own is special, and that trace covers it too."""
    first = _with_symbolic_builtins(model, call, _with_ones_as_needed(model, call, dimensions))
    if others := first.other_examples():
        with contextlib.suppress(CaptureError):
            second = DynamicCall(model, call, first.dimensions, _resized(first.leaves, others))
            if not second.other_examples() and second.admits(first.leaves):
                return second
    return first


def _with_ones_as_needed(model: Any, call: Call, dimensions: Dimensions) -> "DynamicCall":
    """If the model broadcasts an AUTO size of 1, or has one of 0, all such are fixed, as export does."""
    try:
        return DynamicCall(model, call, dimensions, call.leaves)
    except CaptureError:
        fewer = [
            {
                axis: dim
                for axis, dim in dims.items()
                if dim != Dim.AUTO or axis is None or leaf.shape[axis] > 1
            }
            for leaf, dims in zip(call.leaves, dimensions, strict=True)
        ]
        if fewer == list(dimensions):
            raise
    return DynamicCall(model, call, fewer, call.leaves)


def _with_symbolic_builtins(model: Any, call: Call, traced: "DynamicCall") -> "DynamicCall":
    """Traces again where `int()` or `len()` may have tied a size to the example, if nothing else changes."""
    while traced.other_examples():
        known = call.shadowed
        found = traced.exported.findings.namespaces.values()
        call.shadowed = known + [space for space in found if not any(space is other for other in known)]
        again = None
        if len(call.shadowed) > len(known):
            with contextlib.suppress(CaptureError):
                again = DynamicCall(model, call, traced.dimensions, call.leaves)
        if again is None or fingerprint(again.exported.program) != fingerprint(traced.exported.program):
            call.shadowed = known
            break
        traced = again
    return traced


class DynamicCall:
    """`shapes` has, per leaf, a tensor's shape, an integer's value, or nothing for a constant."""

    def __init__(self, model: Any, call: Call, dimensions: Dimensions, leaves: Any) -> None:
        self._model, self._call, self.dimensions = model, call, dimensions
        self._dims = {
            (index, axis): dim for index, dims in enumerate(dimensions) for axis, dim in dims.items()
        }
        self.leaves = _resized(leaves, dict(self._examples_without_ones(leaves)))
        self.exported = export(model, call, self.leaves, dimensions)
        self.sizes = DynamicSizes()
        self._texts: dict[Place, Size] = {}
        for place, dim in self._dims.items():
            example, traced = _size_at(self.leaves, place), _size_at(self.exported.traced, place)
            least = 0 if place[1] is None else 1
            self._texts[place] = self.sizes.declared(call.name_of(*place), dim, example, traced, least)
        self.sizes.add_guards()
        self.shapes = [self._shape(index, leaf) for index, leaf in enumerate(self.leaves)]
        specials = list(self._special_sizes())[:_MOST_SPECIAL_SIZES]
        symbols = self.sizes.symbols.values()
        ones = [{s.name: 1} for s in symbols if s.minimum <= 1 and s.example != 1]
        ones = [point for point in ones if self._allow(point)]
        for special in specials:
            for one in [{}, *ones]:
                if not (self._allow_around(special, one) or self._allow(one | special)):
                    break
                if skewed := next((p for p in _skewed(special) if self._broken_at(one | p)), None):
                    self._allow_around(skewed, one)

    def _examples_without_ones(self, leaves: Any) -> Iterator[tuple[Place, int]]:
        """A trace at size 1 would take broadcasting for granted. AUTO leaves that choice to the example."""
        for place, dim in self._dims.items():
            root, size = getattr(dim, "root", dim), _size_at(leaves, place)
            scaled = (lambda value: value) if root is dim else dim.fn
            ones = (0, scaled(1)) if place[1] is None else (scaled(1),)
            if size in ones and dim != Dim.AUTO and root.max != 1:
                yield place, scaled(2)

    def _shape(self, index: int, leaf: Any) -> list[Size]:
        if isinstance(leaf, Tensor):
            return [self._texts.get((index, axis), size) for axis, size in enumerate(leaf.shape)]
        return [self._texts[index, None]] if self.dimensions[index] else []

    def _values(self, point: Mapping[str, int]) -> dict[str, int]:
        """The examples, but for `point` and the symbols that the trace equated with its own."""
        traced = {text: str(_size_at(self.exported.traced, place)) for place, text in self._texts.items()}
        equated = {traced[name]: value for name, value in point.items() if name in traced}
        return {
            name: point.get(name, equated.get(traced.get(name, ""), symbol.example or 1))
            for name, symbol in self.sizes.symbols.items()
        }

    def _special_sizes(self) -> Iterator[dict[str, int]]:
        """For each number that the trace set aside, the least size that gives it, as of a square image."""
        for text in self.sizes.constraints:
            if _singles_out(text, ast.NotEq):
                points = (dict.fromkeys(symbols_in(text), n) for n in range(2, _LARGEST_SPECIAL_SIZE))
                yield from itertools.islice((p for p in points if _holds(f"not ({text})", p)), 1)

    def other_examples(self) -> dict[Place, int]:
        """Other sizes for those that were declared dynamic, but that the trace has tied to the example."""
        tied = {n for text in self.sizes.constraints if _singles_out(text, ast.Eq) for n in symbols_in(text)}
        others = {}
        for place, dim in self._dims.items():
            root, size, text = getattr(dim, "root", dim), _size_at(self.leaves, place), self._texts[place]
            if dim != Dim.AUTO and (isinstance(text, int) or tied & symbols_in(text)):
                doubled = 2 * size - (0 if root is dim else dim.fn(0))
                others[place] = doubled if dim.max is None or doubled <= dim.max else size // 2
        return others

    def admits(self, leaves: Any) -> bool:
        values = solve_partly([("", text, _size_at(leaves, p)) for p, text in self._texts.items()])[0]
        broken = [text for text in self.sizes.constraints if not _holds(text, values)]
        return not broken or self._allow({name: values[name] for text in broken for name in symbols_in(text)})

    def _allow(self, point: Mapping[str, int]) -> bool:
        """Relaxes the constraints to let these symbols have these values, if a trace there is the same."""
        values = self._values(point)
        if not (broken := self._broken_at(point)):
            return True
        sizes = {symbol: evaluate(text, values) for symbol, text in self.sizes.texts.items()}
        probe = self._export_at(values, values.keys())
        if probe is None or fingerprint(self.exported.program, sizes=sizes) != fingerprint(probe.program):
            return False
        there, examples = DynamicSizes(), self._values({})
        for place, text in self._texts.items():
            size = _size_at(probe.traced, place)
            if isinstance(size, torch.SymInt) or text not in values or values[text] == examples[text]:
                there.note(str(text), size)
        there.add_guards()
        here = " and ".join(f"{name} == {value}" for name, value in point.items())
        elsewhere = " or ".join(f"{name} != {value}" for name, value in point.items())
        kept = [f"{here} or ({text})" if text in broken else text for text in self.sizes.constraints]
        self.sizes.constraints = kept + [f"{elsewhere} or ({t})" for t in there.constraints if t not in kept]
        return True

    def _broken_at(self, point: Mapping[str, int]) -> list[str]:
        values = self._values(point)
        return [text for text in self.sizes.constraints if not _holds(text, values)]

    def _allow_around(self, point: Mapping[str, int], fixed: Mapping[str, int]) -> bool:
        """As `_allow`, for the other sizes too at which the model does what it does at `point`."""
        if fixed.keys() & point.keys():
            return False
        values, broken = self._values({**fixed, **point}), self._broken_at({**fixed, **point})
        moved = {name for name, value in self._values(fixed).items() if value != self._values({})[name]}
        if not broken or (probe := self._export_at(values, moved)) is None:
            return not broken
        there = DynamicSizes()
        for place, text in self._texts.items():
            there.note(str(text), _size_at(probe.traced, place))
        there.add_guards()

        def is_same(size: Callable[[str], Any]) -> bool:
            mine, theirs = ({s: size(text) for s, text in each.texts.items()} for each in (self.sizes, there))
            return fingerprint(self.exported.program, sizes=mine) == fingerprint(probe.program, sizes=theirs)

        def is_same_at(side: int) -> bool:
            square = self._values({**fixed, **dict.fromkeys(point, side)})
            return all(_holds(t, square) for t in there.constraints) and is_same(
                lambda t: evaluate(t, square)
            )

        region = list(there.constraints)
        if not is_same(
            lambda text: evaluate(text, values) if symbols_in(text) <= moved else sympy.Symbol(text)
        ):
            # A shortcut can be compared only size by size.
            (first, least), *others = point.items()
            sides = list(itertools.takewhile(is_same_at, range(least, least + _WIDEST_SHORTCUT)))
            if not sides:
                return False
            region += [f"{least} <= {first}", f"{first} <= {sides[-1]}"]
            region += [f"{name} == {first}" for name, _ in others]
        here = " and ".join(f"({text})" for text in dict.fromkeys(region))
        self.sizes.constraints = [f"({t}) or ({here})" if t in broken else t for t in self.sizes.constraints]
        return True

    def _export_at(self, values: Mapping[str, int], static: Set[str]) -> Export | None:
        """With the sizes that differ from the example's made static, if their symbols are among `static`."""
        sizes = {place: evaluate(text, values) for place, text in self._texts.items()}
        changed = {place: size for place, size in sizes.items() if size != _size_at(self.leaves, place)}
        fixed = [place for place in changed if symbols_in(self._texts[place]) <= static]
        dimensions = [
            {axis: Dim.AUTO if (index, axis) in changed else dim for axis, dim in dims.items()}
            for index, dims in enumerate(self.dimensions)
        ]
        for index, axis in fixed:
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
                line = self.exported.findings.fixed_at.get((index, axis), "")
                raise CaptureError(
                    f"{self._call.name_of(index, axis)} is declared dynamic, but the trace of "
                    f"{label_of(self._model)} holds only where it is {size}{line}\n"
                    "  try: leave it out of dynamic_shapes, or give it Dim.AUTO"
                )
