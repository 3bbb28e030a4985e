"""Operations of other libraries: registered decompositions, and Python bodies that can be traced."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._library.custom_ops import OPDEFS
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._mode_utils import no_dispatch

from .._base.errors import Error, UsageError
from .._graph.control import measure
from .aliasing import same_shape
from .registry import Function, Refusal, overloads
from .state import leaves, tracer

REGISTERED: dict[Any, Callable[..., Any]] = {}

_OWN_NAMESPACES = ("aten", "prims", "prim", "fxkiln")
_KERNEL_KEYS = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")


def register_decomposition(op: Any) -> Callable[[Function], Function]:
    """A decorator for a function that computes `op` with PyTorch's operations, and is compiled in its place.

    `op` is an overload, all the overloads of a name, or what `torch.library.custom_op` returned. The function
    takes the operation's arguments, with defaults filled in. It replaces any earlier one, and fxkiln's own.
    """
    op = getattr(op, "_opoverload", op)
    if not isinstance(op, torch._ops.OpOverload | torch._ops.OpOverloadPacket):
        raise UsageError(f"expected an operation such as torch.ops.mine.swish.default, got {op!r}")

    def register(function: Function) -> Function:
        if not callable(function):
            raise UsageError(f"a decomposition of {op} must be a function, got {function!r}")
        REGISTERED.update(dict.fromkeys(overloads(op), function))
        return function

    return register


def is_custom(op: Any) -> bool:
    return isinstance(op, torch._ops.OpOverload) and op.namespace not in _OWN_NAMESPACES


def advice(op: Any) -> str:
    return f"fxkiln.register_decomposition(torch.ops.{op}) can give it one in PyTorch's operations"


def python_body(op: Any) -> Callable[..., Any] | None:
    """What eager runs on the CPU, if that is written in Python."""
    if (definition := OPDEFS.get(op.name())) is not None:
        bodies = definition._backend_fns
        return bodies.get("cpu") or bodies.get(None) or bodies.get("cuda")  # type: ignore[no-any-return]
    for key in _KERNEL_KEYS:
        if op.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, key)):
            if f"{op.name().replace('::', '/')}/{key}" not in torch.library._impls:
                return None
            cpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
            return functools.partial(torch.library.get_kernel(op, "CPU").call_boxed, cpu)
    return None


def can_infer_results(op: Any) -> bool:
    if (definition := OPDEFS.get(op.name())) is not None:
        return definition._abstract_fn is not None or not op._schema.returns
    return op._can_decompose() or op.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta)  # type: ignore[no-any-return]


def run_registered(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Inside it, `op` is what it would be without it."""
    function = REGISTERED.pop(op)
    try:
        return _run(function, "its registered decomposition", op, args, kwargs)
    finally:
        REGISTERED.setdefault(op, function)


def run_body(op: Any, *args: Any, **kwargs: Any) -> Any:
    body, state = python_body(op), tracer()
    if body is None or not (op._schema.returns or op._schema.is_mutable):
        raise Refusal(f"it has no Python body that computes a result; {advice(op)}")
    try:
        draws, truths = state.draws.count, state.scalars.truths_read
        result, steps = _recorded(body, op, args, kwargs)
        if state.scalars.truths_read != truths:
            raise Refusal("its Python body makes a decision from tensor values")
        is_repeatable = not op._schema.is_mutable and state.draws.count == draws
        if is_repeatable and any(target is measure for target, _ in steps):
            steps = _recorded(body, op, args, kwargs)[1]  # Later traces reuse what the first one counted.
        if is_repeatable and _recorded(body, op, args, kwargs)[1] != steps:
            raise Refusal("its Python body computes something else at each call")
    except Refusal as refusal:
        raise Refusal(f"{refusal}; {advice(op)}") from refusal
    return result


def _recorded(body: Callable[..., Any], op: Any, args: Any, kwargs: Any) -> tuple[Any, list[Any]]:
    """The result, and for each call that it added the operation and its constant operands."""
    recorder = tracer().recorder

    def constant(operand: fx.Node) -> Any:
        with no_dispatch():
            return recorder.constants[operand.target].tolist() if operand.op == "get_attr" else None  # type: ignore[index]

    before = len(recorder.graph.nodes)
    result = _run(body, "its Python body", op, args, kwargs)
    added = zip(range(len(recorder.graph.nodes) - before), reversed(recorder.graph.nodes), strict=False)
    calls = [(n.target, repr(fx.map_arg((n.args, n.kwargs), constant))) for _, n in added if n.args]
    # Each trace gives new names to its sizes from data.
    return result, [(target, re.sub(r"\bu\d+", "u", operands)) for target, operands in calls]


def _run(function: Callable[..., Any], what: str, op: Any, args: Any, kwargs: Any) -> Any:
    try:
        result = function(*args, **kwargs)
    except (Error, MemoryError):
        raise
    except GuardOnDataDependentSymNode as error:
        raise Refusal(f"{what} makes a decision from tensor values") from error
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:200]
        raise Refusal(f"{what} cannot be traced ({type(error).__name__}: {cause})") from error
    _check_result(result, what, op, args, kwargs)
    return result


def _check_result(result: Any, what: str, op: Any, args: Any, kwargs: Any) -> None:
    """Against the operation's fake kernel, by which the rest of the model was traced."""
    try:
        expected = list(leaves(tracer().infer(op, *args, **kwargs)))
    except Exception:
        return  # It has none.
    got = list(leaves(result))
    if len(got) != len(expected):
        raise Refusal(f"{what} gives {len(got)} results, not {len(expected)}")
    for mine, theirs in zip(got, expected, strict=True):
        if not isinstance(theirs, Tensor) or theirs._has_symbolic_sizes_strides:  # type: ignore[attr-defined]
            continue
        if (
            not isinstance(mine, Tensor)
            or mine.dtype != theirs.dtype
            or not same_shape(mine.shape, theirs.shape)
        ):
            given = f"{mine.dtype} {list(mine.shape)}" if isinstance(mine, Tensor) else repr(mine)
            raise Refusal(f"{what} gives {given}, not {theirs.dtype} {list(theirs.shape)}")
