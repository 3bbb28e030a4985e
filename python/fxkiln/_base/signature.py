"""What a graph takes, holds and returns. Stored in every module; imports neither torch nor IREE."""

from dataclasses import dataclass, field
from typing import Any, Literal

# A size is a number, or a Python expression over symbols and integers that uses only
# + - * // % ** min() max(). Constraints may also use comparisons, `and`, `or` and `not`.
# Real-valued scalars may also use /, float literals, float(), floor(), ceil(), trunc(), round(), sqrt().
# `sizes.parse` holds this grammar.
Size = int | str


@dataclass(frozen=True)
class TensorType:
    dtype: str  # A name in `dtypes.TABLE`.
    shape: tuple[Size, ...]


@dataclass(frozen=True)
class Symbol:
    name: str
    minimum: int = 1
    maximum: int | None = None
    example: int | None = None


@dataclass(frozen=True)
class Input:
    """One leaf of the arguments.

    A `tensor` has a `type`. An `int` has a Size as its `value`. A `constant` was fixed when the
    graph was traced: calls must pass `value`, and the compiled function does not take it.
    """

    name: str
    kind: Literal["tensor", "int", "constant"]
    type: TensorType | None = None
    value: Any = None
    mutated: bool = False
    used: bool = True


@dataclass(frozen=True)
class Weight:
    """A tensor that lives in the module. A `mutated` one is state, kept between calls.

    A `checkpoint` weight is one that a state dict holds. A `constant` is not: a traced constant or a
    non-persistent buffer. A `seed` is integer state that the runtime fills with random bits at each load.
    """

    name: str
    type: TensorType
    mutated: bool = False
    aliases: tuple[str, ...] = ()  # The other names of a tied weight.
    role: Literal["checkpoint", "constant", "seed"] = "checkpoint"


@dataclass(frozen=True)
class Output:
    """One leaf of the results.

    A `tensor` has a `type`; if it is a mutated input itself, `alias` is that input's position.
    A `scalar` is the expression `value` over the symbols. A `constant` is `value` itself.
    """

    kind: Literal["tensor", "scalar", "constant"]
    type: TensorType | None = None
    value: Any = None
    alias: int | None = None


@dataclass(frozen=True)
class Tree:
    """How leaves nest. Leaves are numbered left to right.

    An `object` is a dataclass, named tuple or mapping class called `name` ("module:qualname").
    A `complex` tensor's one leaf holds its parts in a last dimension of 2; a `number`'s is a 0-d tensor.
    """

    kind: Literal["leaf", "tuple", "list", "dict", "object", "complex", "number"] = "leaf"
    children: tuple["Tree", ...] = ()
    keys: tuple[str | int, ...] = ()
    name: str = ""


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]
    # A dict with one entry per parameter, in the source's order; each is passed by position or name.
    input_tree: Tree
    output_tree: Tree
    weights: tuple[Weight, ...] = ()
    symbols: tuple[Symbol, ...] = ()
    constraints: tuple[str, ...] = field(default=())
    # Sizes that a call finds as it runs. The shapes of results may have them.
    data_sizes: tuple[Symbol, ...] = ()
