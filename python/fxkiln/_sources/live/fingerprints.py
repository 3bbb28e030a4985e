"""Digests of exported programs, to tell whether two traces of a model compute the same thing."""

import hashlib
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind

from ..._decompose.symbols import SYMBOLIC_TYPES

aten = torch.ops.aten

# A trace leaves these out where it can see that they change nothing.
_IDLE_AT_ONE_TYPE = {aten.alias, aten.contiguous, aten.detach, aten.expand, aten.slice, aten.to}
# Where the body is among the arguments of an operator that only sets a mode.
_BODY_POSITIONS = {"wrap_with_set_grad_enabled": 1, "wrap_with_autocast": 4}


def fingerprint(
    program: ExportedProgram, *, sizes: Mapping[Any, int] | None = None, earlier_inputs: int | None = None
) -> str:
    """Equal for programs whose results and updates are the same expressions of inputs and weights.

    Symbols have their example values, or those in `sizes`. With `earlier_inputs`, that many inputs belong
    to an earlier call of the model, and updates to weights are left out, since each call repeats them.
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
    def __init__(self, sizes: Mapping[Any, int], counts_updates: bool) -> None:
        self._sizes = sizes
        self._counts_updates = counts_updates
        self.updates: list[str] = []

    def results(self, module: fx.GraphModule, arguments: Sequence[Any]) -> Any:
        env = dict(zip(module.graph.find_nodes(op="placeholder"), arguments, strict=True))
        for node in module.graph.nodes:
            if isinstance(node.meta.get("val"), (*SYMBOLIC_TYPES, int)):
                env[node] = self._number(node.meta["val"])
                if env[node] is not None:
                    continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), env.__getitem__)
            if node.target is aten.copy_.default and isinstance(node.args[1], fx.Node):
                args = (args[0], env[self._before_broadcast(node.args[1])])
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
        return None if getattr(expr, "free_symbols", None) else value.node.pytype(expr)

    def _type(self, node: Any) -> Any:
        """Equal to no other node's if it is not known."""
        value = node.meta.get("val")
        shape = [*map(self._number, value.shape)] if isinstance(value, Tensor) else [None]
        return (node, [node]) if None in shape else (value.dtype, shape)

    def _before_broadcast(self, source: Any) -> Any:
        """`x[a:b] = source` drops the leading 1s of `source` and expands it, as `copy_` itself would."""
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
        if is_idle and self._type(node) == self._type(node.args[0]):
            return args[0]
        is_update = hasattr(target, "_schema") and target._schema.is_mutable
        if is_update and not self._counts_updates and str(args[0]).startswith("weight"):
            return args[0]
        digest = _digest(str(target), fx.node.map_aggregate((args, kwargs), self._plain))
        if is_update and self._counts_updates:
            self.updates.append(digest)
        return digest

    def _plain(self, value: Any) -> Any:
        if not isinstance(value, fx.GraphModule):
            return value
        return self.results(value, [str(n) for n in range(len(value.graph.find_nodes(op="placeholder")))])
