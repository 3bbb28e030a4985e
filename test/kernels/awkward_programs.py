"""Random programs of mixed dtypes, over masks with empty rows and constant regions, at far-apart sizes.

A program grows a step at a time while eager runs it. A step is kept only if its result is well defined: it
must survive a few rounding errors, and one that can jump, such as a comparison, reads only exact values.
"""

import contextlib
import math
import random
from dataclasses import dataclass

import torch
from awkward_steps import KINDS
from torch.export import Dim

FLOATS = [torch.float32] * 4 + [torch.float16, torch.float16, torch.bfloat16, torch.float64]
OTHERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
TOLERANCES = {torch.float16: 2e-2, torch.bfloat16: 5e-2}
_SIZES = (1, 2, 3, 5, 8, 13, 16, 17, 32, 40)
_NOISE = {torch.float16: 2**-11, torch.bfloat16: 2**-8}


@dataclass
class Value:
    """Eager's tensors for each call, and their shadows: the same in f64, with noise for each rounding."""

    tensors: list
    shadows: list
    is_exact: bool = True
    tolerance: float = 1e-4


class Program(torch.nn.Module):
    """`calls` has arguments for it, and `entries` the example and dynamic shapes of each entry point."""

    def __init__(self, seed, longest):
        """A dynamic size may reach about `longest`."""
        super().__init__()
        torch.manual_seed(seed)
        pick = random.Random(seed)
        self._steps, self._most_elements = [], 100 * longest
        self._weight_name = f"weight_{seed}"
        self._draw_inputs(pick, longest)
        values = [Value(list(each), list(map(_wide, each))) for each in zip(*self.calls, strict=True)]
        weight = self.get_buffer(self._weight_name)
        values.append(Value([weight] * len(self.calls), [_wide(weight)] * len(self.calls)))
        first, count = len(values), pick.randrange(3, 7)
        while len(self._steps) < count:
            self._try_step(pick, values)
        read = {operand for _, operands in self._steps for operand in operands}
        self._returned = [n for n in range(first, len(values)) if n not in read or pick.random() < 0.1]
        self.tolerances = [values[n].tolerance for n in self._returned]

    def forward(self, *inputs):
        values = [*inputs, self.get_buffer(self._weight_name)]
        for step, operands in self._steps:
            values.append(step.function(*(values[n] for n in operands)))
        return [values[n] for n in self._returned]

    def __str__(self):
        lines = [", ".join(f"{x.dtype}{list(x.shape)}" for x in call) for call in self.calls]
        for step, operands in self._steps:
            code, cells = step.function.__code__, step.function.__closure__ or ()
            chosen = {name: cell.cell_contents for name, cell in zip(code.co_freevars, cells, strict=True)}
            lines.append(f"line {code.co_firstlineno} of values {operands} with {chosen}")
        return "\n".join([*lines, f"returns {self._returned}"])

    def _draw_inputs(self, pick, longest):
        shape, axis = [pick.choice(_SIZES[:4]), *pick.choices(_SIZES, k=2)], pick.choice([None, 0, 1, 1, 2])
        rest = math.prod(shape) // shape[axis or 0]
        far = max(min(pick.choice([longest // 10, longest]), 50 * longest // rest), 50) + pick.randrange(9)
        lengths = [shape[0]] * 2 if axis is None else [pick.randrange(6, 12), far, pick.randrange(1, 6)]
        dtypes = [pick.choice(FLOATS), pick.choice(FLOATS + OTHERS), pick.choice(OTHERS), torch.bool]
        stretched = [None, *(pick.choice([None, None, 0, 1, 2]) for _ in dtypes[1:])]

        def shape_at(length, one):
            return [1 if n == one else length if n == (axis or 0) else size for n, size in enumerate(shape)]

        self.calls = [
            [
                _patchy(pick, shape_at(length, one), dtype)
                for dtype, one in zip(dtypes, stretched, strict=True)
            ]
            for length in lengths
        ]
        self.register_buffer(self._weight_name, _patchy(pick, shape_at(1, axis), pick.choice(FLOATS)))
        self.entries = [(self.calls[0], None)]
        if axis is not None:
            # Every entry point calls its size n, whatever the bounds.
            choices = [(0, 1), (1, 1), (1, far // 2)]
            self.entries = [
                (
                    self.calls[n],
                    (tuple({} if one == axis else {axis: Dim("n", min=least)} for one in stretched),),
                )
                for n, least in [pick.choice(choices[:2]), *pick.choices(choices, k=pick.random() < 0.2)]
            ]

    def _try_step(self, pick, values):
        step = pick.choice(KINDS)(pick)
        recent = pick.choice([len(values) - 1] * 2 * bool(self._steps) + [pick.randrange(len(values)), 0])
        others = pick.choices(range(len(values)), k=step.function.__code__.co_argcount - 1)
        operands = pick.sample([recent, *others], 1 + len(others))
        with contextlib.suppress(RuntimeError, TypeError, IndexError, ValueError):
            if value := self._result(step, [values[n] for n in operands], len(values)):
                self._steps.append((step, operands))
                values.append(value)

    def _result(self, step, operands, phase):
        is_exact = all(operand.is_exact for operand in operands)
        sizes = [max(x.shape) for operand in operands for x in operand.tensors]
        if (step.jumps and not is_exact) or (step.is_quadratic and max(sizes) ** 2 > 2 * self._most_elements):
            return None
        if step.is_masked and not operands[-1].is_exact:
            return None
        tensors = [step.function(*call) for call in zip(*(each.tensors for each in operands), strict=True)]
        if not all(0 < x.numel() <= self._most_elements for x in tensors):
            return None
        shadows = [
            _wide(step.function(*call)) for call in zip(*(each.shadows for each in operands), strict=True)
        ]
        dtype = tensors[0].dtype
        if is_exact and not step.rounds and all(map(_agree, tensors, shadows, [0] * len(tensors))):
            return Value(tensors, shadows)
        if step.jumps or not dtype.is_floating_point:
            return None
        noise = _NOISE.get(dtype, 2**-20)
        shadows = [x * (1 + noise * (x.nan_to_num(0, 0, 0) * 1e4 + phase).sin().sign()) for x in shadows]
        tolerance = max(TOLERANCES.get(dtype, 0), *(operand.tolerance for operand in operands))
        is_steady = all(_agree(x, y, tolerance / 4) for x, y in zip(tensors, shadows, strict=True))
        return Value(tensors, shadows, False, tolerance) if is_steady else None


def _wide(x):
    return x.double() if x.is_floating_point() else x


def _agree(x, shadow, tolerance):
    if not x.is_floating_point():
        return torch.equal(x, shadow)
    largest = float(shadow.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(x.double(), shadow, 0, tolerance * largest, equal_nan=True)


def _patchy(pick, shape, dtype):
    """Values that most arithmetic keeps exact, with slabs of zeros and of one number."""
    x = torch.randint(-12, 13, shape)
    if dtype.is_floating_point:
        x = x / 4
    elif dtype == torch.bool:
        x = x > pick.choice([-8, 0, 8])
    elif pick.random() < 0.5:
        x = x * 10
    for _ in range(pick.randrange(4)):
        dim = pick.randrange(3)
        start = pick.randrange(shape[dim])
        length = pick.randint(1, min(shape[dim] - start, shape[dim] // 2 + 1))
        x.narrow(dim, start, length).fill_(pick.choice([0, 0, 3]))
    return x.to(dtype)
