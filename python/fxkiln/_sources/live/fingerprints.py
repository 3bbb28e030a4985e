"""Digests of exported programs, to tell whether two traces of a model compute the same thing."""

import hashlib
import math
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ..._decompose.dispatch import with_defaults
from ..._decompose.state import leaves
from ..._decompose.symbols import SYMBOLIC_TYPES

aten = torch.ops.aten

# A trace leaves these out where it can see that they change nothing.
_IDLE_AT_ONE_TYPE = {aten.alias, aten.contiguous, aten.detach, aten.expand, aten.slice, aten.to}
# Where the value is among the arguments of the operations that `x[...] = value` becomes.
_WRITTEN_VALUES: dict[Any, int] = {aten.copy_.default: 1, aten.fill_.Tensor: 1, aten.index_put_.default: 2}
_REARRANGEMENTS = {
    getattr(aten, name)
    for name in "cat flatten permute reshape select slice squeeze transpose unsqueeze view".split()  # noqa: SIM905
}
_LARGEST_REARRANGED = 2**23
# Where the body is among the arguments of an operator that only sets a mode.
_BODY_POSITIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def fingerprint(
    program: ExportedProgram, *, sizes: Mapping[Any, Any] | None = None, earlier_inputs: int | None = None
) -> str:
    """Equal for programs whose results and updates are the same expressions of inputs and weights.

    Symbols have their example values, or those in `sizes`, which may be symbols again. With `earlier_inputs`,
    that many inputs belong to an earlier call of the model, and updates to weights are left out, since each
    call repeats them.
    """
    arguments, position = [], -(earlier_inputs or 0)
    for spec in program.graph_signature.input_specs:
        if spec.kind == InputKind.USER_INPUT:
            arguments.append(f"input {position}")
            position += 1
        elif spec.kind == InputKind.CONSTANT_TENSOR:
            # PyTorch 2.13's export numbers constants in order of use, so only their contents compare.
            arguments.append(f"weight {digest_of_values(program.constants[str(spec.target)])}")
        else:
            arguments.append(f"weight {spec.target}")
    walk = _Walk(sizes or {}, counts_updates=earlier_inputs is None)
    return _digest(walk.results(program.graph_module, arguments), walk.updates)


def digest_of_values(tensor: Any) -> str:
    contents = tensor.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    return _digest(tensor.dtype, tensor.shape, hashlib.sha256(contents.data).digest())


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class _Walk:
    def __init__(self, sizes: Mapping[Any, Any], counts_updates: bool) -> None:
        self._sizes = sizes
        self._counts_updates = counts_updates
        self.updates: list[str] = []
        # For a value that holds only elements of one weight: the weight, and which element is where.
        self._arrangements: dict[str, tuple[str, Tensor]] = {}

    def results(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        env = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            if isinstance(node.meta.get("val"), (*SYMBOLIC_TYPES, int)):
                env[node] = self._number(node.meta["val"])
                if env[node] is not None:
                    continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), env.__getitem__)
            if (at := _WRITTEN_VALUES.get(node.target)) and isinstance(node.args[at], fx.Node):
                args = (*args[:at], env[self._before_broadcast(node.args[at])], *args[at + 1 :])
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                env[node] = getattr(module, node.target)
            elif node.op != "placeholder":
                env[node] = self._call(node, args, kwargs)

    def _number(self, value: Any) -> Any:
        """None if it depends on tensor values."""
        if not isinstance(value, SYMBOLIC_TYPES):
            return value
        expr = value.node.expr.xreplace({**value.node.shape_env.backed_var_to_val, **self._sizes})
        if not (free := getattr(expr, "free_symbols", None)):
            return value.node.pytype(expr)
        return str(expr) if free <= set(self._sizes.values()) else None

    def _type(self, node: Any) -> Any:
        """Equal to no other node's if it is not known."""
        value = node.meta.get("val")
        shape = [*map(self._number, value.shape)] if isinstance(value, Tensor) else [None]
        return (node, [node]) if None in shape else (value.dtype, shape)

    def _before_broadcast(self, source: Any) -> Any:
        """`x[a:b] = source` drops the leading 1s of `source` and expands it, as the write itself would."""
        if source.target is aten.expand.default:
            source = source.args[0]
        if source.target is aten.view.default:
            after, before = self._type(source)[1], self._type(source.args[0])[1]
            if before == [1] * (len(before) - len(after)) + after:
                return source.args[0]
        return source

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target: Any = node.target
        if target is operator.getitem and isinstance(args[0], list | tuple):
            return args[0][args[1]]
        if (at := _BODY_POSITIONS.get(target.__name__)) is not None:
            results = self.results(args[at], args[at + 1 :])
            return [_digest(args[:at], result) for result in results] if at > 1 else results
        is_idle = getattr(target, "overloadpacket", None) in _IDLE_AT_ONE_TYPE
        is_idle |= "upsample" in target.__name__ and target._overloadname == "vec" and args[-1] is None
        if is_idle and self._type(node) == self._type(node.args[0]):
            return args[0]
        is_update = hasattr(target, "_schema") and target._schema.is_mutable
        if is_update and not self._counts_updates and str(args[0]).startswith("weight"):
            return args[0]
        if target is aten.fill_.Tensor:
            target = aten.copy_.default
        if target is aten.slice.Tensor:  # Indexing spells the bounds in another way if one is symbolic.
            x, dim, start, end, step = with_defaults(target, args, kwargs)[0]
            args, kwargs = (x, dim, start or 0, sys.maxsize if end is None else end, step), {}
        digest = _digest(len(self.updates), str(target), fx.node.map_aggregate((args, kwargs), self._plain))
        if not is_update:
            return self._rearranged(node, args, kwargs, digest)
        if self._counts_updates:
            self.updates.append(digest)
        # A write returns its target, and a trace may go on with either.
        return args[0] if self._counts_updates else digest

    def _rearranged(self, node: Any, args: Any, kwargs: Any, digest: str) -> str:
        """`digest`, or a weight's own name where `node` has taken it apart and put it together again."""
        if getattr(node.target, "overloadpacket", None) not in _REARRANGEMENTS:
            return digest
        if any(isinstance(option, str) for option in leaves(args[1:])):  # It is not known.
            return digest
        is_list = isinstance(args[0], list | tuple)
        operands = zip(node.args[0], args[0], strict=True) if is_list else [(node.args[0], args[0])]
        parts = [self._arrangement(*operand) for operand in operands]
        weights = {part and part[0] for part in parts}
        if len(weights) != 1 or (weight := weights.pop()) is None or self._type(node)[0] is node:
            return digest
        places = [part[1] for part in parts if part]
        places = node.target(places if is_list else places[0].contiguous(), *args[1:], **kwargs)
        if torch.equal(places, self._arrangements[weight][1]):
            return weight
        self._arrangements[digest] = weight, places
        return digest

    def _arrangement(self, node: fx.Node, name: str) -> tuple[str, Tensor] | None:
        if name not in self._arrangements and name.startswith("weight"):
            shape = self._type(node)[1]
            if math.prod(shape) <= _LARGEST_REARRANGED:
                self._arrangements[name] = name, torch.arange(math.prod(shape), dtype=torch.int32).view(shape)
        return self._arrangements.get(name)

    def _plain(self, value: Any) -> Any:
        if not isinstance(value, fx.GraphModule):
            return value
        return self.results(value, [str(n) for n in range(len(value.graph.find_nodes(op="placeholder")))])
