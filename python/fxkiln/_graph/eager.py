"""Running a Graph in eager PyTorch: the source for the reference, or its primitives."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from .._base.errors import CallError
from .._base.signature import Signature
from .._base.sizes import evaluate, facts, solve_partly
from . import control
from .nodes import REAL, SIZE
from .widening import Widened, can_widen, uses_half, widened

aten = torch.ops.aten


@dataclass(frozen=True)
class Reference:
    """One eager call: a value per output leaf, the non-constant inputs after it, and the new state."""

    outputs: list[Any]
    inputs: list[Any]
    weights: dict[str, Tensor]


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.detach().cpu()
    array = np.array(value)
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _arguments(signature: Signature, inputs: Sequence[Any], weights: Mapping[str, Any]) -> list[Any]:
    """Inputs, then weights, with copies of those that the graph writes to."""
    described = [spec for spec in signature.inputs if spec.kind != "constant"]
    if len(inputs) != len(described):
        raise CallError(f"expected {len(described)} inputs, got {len(inputs)}")
    arguments = []
    for spec, value in zip(described, inputs, strict=True):
        if spec.kind == "tensor" and value is not None:
            value = as_tensor(value).clone() if spec.mutated else as_tensor(value)
        arguments.append(value)
    for weight in signature.weights:
        name = next((name for name in (weight.name, *weight.aliases) if name in weights), None)
        if name is None:
            raise CallError(f"no value was given for the weight {weight.name}")
        value = as_tensor(weights[name])
        arguments.append(value.clone() if weight.mutated else value)
    return arguments


def _result(signature: Signature, outputs: Sequence[Any], arguments: list[Any]) -> Reference:
    count = len(arguments) - len(signature.weights)
    pairs = zip(signature.weights, arguments[count:], strict=True)
    return Reference(list(outputs), arguments[:count], {w.name: value for w, value in pairs if w.mutated})


@contextlib.contextmanager
def leaving_vmaps() -> Iterator[None]:
    """Dynamo's graphs enter and leave `vmap` by separate calls, and an error may come between them."""
    depth = torch._C._functorch.get_dynamic_layer_stack_depth()
    try:
        yield
    finally:
        torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)


def run_original(
    signature: Signature,
    original: fx.GraphModule,
    module: fx.GraphModule,
    inputs: Sequence[Any],
    weights: Mapping[str, Any],
) -> Reference:
    arguments = _arguments(signature, inputs, weights)
    widen = uses_half(module) and can_widen(module)
    if widen:
        arguments = widened(arguments)
    with torch.no_grad(), leaving_vmaps(), Widened() if widen else contextlib.nullcontext():
        outputs = original(*arguments)
    return _result(signature, outputs, arguments)


def symbol_values(signature: Signature, inputs: Sequence[Any]) -> dict[str, int]:
    """The symbols that the flat, non-constant `inputs` determine."""
    names = [spec.name for spec in signature.inputs if spec.kind != "constant"]
    return solve_partly(facts(signature, dict(zip(names, inputs, strict=True))))[0]


class PrimitiveInterpreter(fx.Interpreter):
    """Runs `Graph.module`, in which tensors are values and sizes are expressions over `symbols`."""

    def __init__(
        self, module: fx.GraphModule, symbols: Mapping[str, int], graph: fx.Graph | None = None
    ) -> None:
        super().__init__(module, graph=graph)
        self.extra_traceback = False
        self._symbols = dict(symbols)

    def _run(self, body: control.Body, *operands: Any) -> Any:
        return PrimitiveInterpreter(self.module, self._symbols, body.graph).run(*operands)  # type: ignore[arg-type]

    def _branch(self, test: Any, then: Any, otherwise: Any, operands: Any, symbols: Any) -> Any:
        results = self._run(then if test else otherwise, *operands)
        self._symbols |= {name: results[result].shape[axis] for name, (result, axis) in symbols.items()}
        return results

    def _loop(self, count: Any, step: Any, body: Any, carried: Any, operands: Any) -> Any:
        for number in itertools.count() if count is None else range(count):
            if count is None and not carried[0]:
                break
            self._symbols[step or ""] = number
            carried = self._run(body, *carried, *operands)
        return carried

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in (SIZE, REAL):
            value = evaluate(args[0], self._symbols)
            return float(value) if target is REAL else value
        if target is control.measure:
            return self._symbols.update({args[1]: int(args[0])})
        if target in (control.branch, control.loop):
            return (self._branch if target is control.branch else self._loop)(*args)
        if target is aten.view.default:
            return args[0].reshape(args[1])
        if target is aten.as_strided.default:
            return target(args[0].clone(memory_format=torch.contiguous_format), *args[1:])
        return target(*args, **kwargs)


def run_primitives(
    signature: Signature, module: fx.GraphModule, inputs: Sequence[Any], weights: Mapping[str, Any]
) -> Reference:
    arguments = _arguments(signature, inputs, weights)
    symbols = symbol_values(signature, inputs)
    with torch.no_grad():
        results = iter(PrimitiveInterpreter(module, symbols).run(*arguments))
    outputs = []
    for output in signature.outputs:
        if output.kind == "tensor":
            outputs.append(next(results))
        else:
            outputs.append(evaluate(output.value, symbols) if output.kind == "scalar" else output.value)
    mutated = [spec.mutated for spec in signature.inputs if spec.kind != "constant"]
    mutated += [weight.mutated for weight in signature.weights]
    arguments = [next(results) if flag else old for flag, old in zip(mutated, arguments, strict=True)]
    return _result(signature, outputs, arguments)
