"""Seeded random values for the inputs and weights of a signature. Needs no torch."""

import math
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._base import dtypes, sizes
from .._base.errors import CallError
from .._base.signature import Signature
from .program import Sample

_MASK_DENSITY = 0.75


def example_symbols(signature: Signature) -> dict[str, int]:
    symbols = (*signature.symbols, *signature.data_sizes)
    return {s.name: max(s.minimum, 2) if s.example is None else s.example for s in symbols}


def draw(sample: Sample, dtype: str, shape: tuple[int, ...], generator: np.random.Generator) -> np.ndarray:
    count, numpy_dtype = math.prod(shape), dtypes.NUMPY[dtype]
    values: np.ndarray
    if dtype in dtypes.FLOATS:
        uniform = sample.kind == "uniform"
        wide: Any = np.float64 if dtype == "f64" else np.float32
        values = generator.random(count, wide) if uniform else generator.standard_normal(count, wide)
        values *= sample.second - sample.first if uniform else sample.second
        values += sample.first
    elif sample.kind == "mask" or dtype == "bool":
        values = generator.random(count, np.float32) < (1 if sample.kind == "uniform" else _MASK_DENSITY)
    else:
        low, high = int(sample.first), min(int(sample.second), np.iinfo(numpy_dtype).max)
        # Where indices repeat, eager does not say which write wins.
        distinct = sample.kind == "index" and count <= high
        values = (
            generator.choice(high, count, replace=False) if distinct else generator.integers(low, high, count)
        )
    return values.astype(numpy_dtype, copy=False).reshape(shape)


def _generator(seed: int, name: str) -> np.random.Generator:
    return np.random.default_rng([seed, zlib.crc32(name.encode())])


def _consistent(signature: Signature, chosen: Mapping[str, int]) -> dict[str, int]:
    """Examples for the other symbols, except where a constraint such as `s0 == s3*s4` defines one."""
    values = example_symbols(signature) | dict(chosen)
    for constraint in signature.constraints:
        sides = [side.strip() for side in constraint.split("==")]
        if len(sides) == 2 and not re.search(r"[<>!]|\b(and|or|not)\b", constraint):
            for name, other in (sides, sides[::-1]):
                if name in values and name not in chosen:
                    values[name] = int(sizes.evaluate(other, values))
                    break
    return values


def random_inputs(
    signature: Signature,
    samples: Sequence[Sample],
    given: Mapping[str, Any] | None = None,
    *,
    symbols: Mapping[str, int] | None = None,
    seed: int = 0,
) -> list[Any]:
    """The flat non-constant inputs: those `given` by name, and the rest at sizes that fit them."""
    given = given or {}
    specs = [spec for spec in signature.inputs if spec.kind != "constant"]
    solved = sizes.solve_partly(sizes.facts(signature, given))[0]
    values = _consistent(signature, solved | dict(symbols or {}))

    inputs = []
    for spec, sample in zip(specs, samples, strict=False):
        if spec.name in given:
            inputs.append(given[spec.name])
        elif spec.type is None:
            inputs.append(sizes.evaluate(spec.value, values) or 0)
        else:
            shape = tuple(int(sizes.evaluate(size, values)) for size in spec.type.shape)
            if any(size < 0 for size in shape):
                raise CallError(f"{spec.name} would have the shape {list(shape)}")
            if spec.used or spec.mutated:
                inputs.append(draw(sample, spec.type.dtype, shape, _generator(seed, spec.name)))
            else:
                # Untouched pages of zeros take no memory.
                inputs.append(np.zeros(shape, dtypes.NUMPY[spec.type.dtype]))
    return inputs


class RandomWeights(Mapping[str, np.ndarray]):
    """Values for the weights in `names`. Each is made when asked for, and is the same every time."""

    def __init__(
        self, signature: Signature, samples: Sequence[Sample], names: Collection[str], seed: int = 0
    ) -> None:
        wanted = set(names)
        pairs = zip(signature.weights, samples[len(samples) - len(signature.weights) :], strict=True)
        self._weights = {
            weight.name: (weight.type, sample) for weight, sample in pairs if weight.name in wanted
        }
        self._seed = seed

    def __getitem__(self, name: str) -> np.ndarray:
        kind, sample = self._weights[name]
        return draw(sample, kind.dtype, dtypes.static_shape(kind), _generator(self._seed, name))

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)
