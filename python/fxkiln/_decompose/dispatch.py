"""The dispatch mode that turns PyTorch operations into primitives, in one pass.

It sits below autograd, so composite operations arrive whole. Each is, in order of preference:
rewritten by the user's decomposition or Python body or by one of our rules,
 made functional, recorded as a primitive, decomposed by its composite
kernel or by PyTorch's table, or recorded as unsupported.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._subclasses import fake_tensor
from torch.fx.experimental import _config as shape_config
from torch.utils._mode_utils import no_dispatch

from .._base.errors import UnsupportedOp, UnsupportedOpError
from .._base.primitives import PRIMITIVES
from .._graph.nodes import unsupported_ops
from . import complex_numbers, custom, mutation, rules  # noqa: F401 (importing the rules registers them)
from .aliasing import is_view, same_shape
from .bounds import Budget
from .recorder import Recorder
from .registry import NAMED_RULES, RULES, Refusal
from .scalars import depends_on_data
from .state import ACTIVE, DRAWS, TraceState, leaves
from .symbols import SYMBOLIC_TYPES

aten = torch.ops.aten

_NO_RESULT_TYPE = (
    fake_tensor.UnsupportedOperatorException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.DataDependentOutputException,
    NotImplementedError,
)
_ENUMERATIONS: dict[str, dict[int, Any]] = {
    "ScalarType": {4: torch.int64, 6: torch.float32},
    "Layout": {0: torch.strided},
    "MemoryFormat": {0: torch.contiguous_format, 1: torch.preserve_format},
}
_DATA_DEPENDENT = "its output size depends on tensor values"


@functools.cache
def is_composite(op: Any) -> bool:
    has_kernel = torch._C._dispatch_has_kernel(op.name())
    return has_kernel and op._can_decompose() and not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)


@functools.cache
def _is_primitive(op: Any) -> bool:
    return str(op) in PRIMITIVES


def _is_known(op: Any) -> bool:
    has_rule = op in RULES or op.name() in NAMED_RULES or op in decomposition_table
    return has_rule or not torch._C._dispatch_has_kernel(op.name()) or op._can_decompose()


@functools.cache
def _parameters(op: Any) -> tuple[tuple[str, bool, Any], ...]:
    return tuple((a.name, a.kwarg_only, _default(a)) for a in op._schema.arguments)


def _default(argument: Any) -> Any:
    """A schema holds the default of a dtype, layout or memory format as a number."""
    if type(argument.default_value) is int:
        for kind, values in _ENUMERATIONS.items():
            if kind in str(argument.real_type):
                return values[argument.default_value]
    return argument.default_value


def with_defaults(op: Any, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    positional, named = list(args), {}
    for name, keyword_only, default in _parameters(op)[len(args) :]:
        if keyword_only:
            named[name] = kwargs.get(name, default)
        else:
            positional.append(kwargs.get(name, default))
    return positional, named


class Tracer(TraceState):
    def __init__(self, recorder: Recorder, budget: Budget) -> None:
        super().__init__(recorder, budget)
        # Or a custom operation's body could hand a null pointer to native code.
        recorder.fake_mode._allow_unsafe_data_ptr_access = False
        self._depth = 0
        self._has_unknown_sizes = False

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        # PyTorch 2.13's fake tensors log every exception of a meta kernel, including those that are handled
        # here.
        log = logging.getLogger(fake_tensor.__name__)
        was_disabled, log.disabled = log.disabled, True
        token, outer_draws = ACTIVE.set(self), DRAWS.set(self.draws)
        # PyTorch 2.13's composite kernels, such as LSTM's, would otherwise call oneDNN.
        had_mkldnn = torch._C._get_mkldnn_enabled()
        torch._C._set_mkldnn_enabled(False)
        try:
            with (
                torch.inference_mode(),
                shape_config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
                self.recorder.fake_mode,
                self,
            ):
                yield
        finally:
            torch._C._set_mkldnn_enabled(had_mkldnn)
            ACTIVE.reset(token)
            DRAWS.reset(outer_draws)
            log.disabled = was_disabled

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "prim" or func in _QUERIES:
            return func(*args, **(kwargs or {}))
        if func is aten.size.default:  # A C++ composite that takes plain numbers fixes them, as in export.
            return [int(size) for size in args[0].shape]
        self.budget.spend_on(func, args)
        args = self._traced(args)
        kwargs = {name: self._traced(value) for name, value in kwargs.items()} if kwargs else {}
        with self:
            try:
                return self._lower(func, args, kwargs)
            except Refusal as refusal:
                if self._depth:
                    raise
                return self._unsupported(func, args, kwargs, str(refusal))

    def _traced(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.layout != torch.strided or value.is_nested or value.is_quantized:
                place = str(self.recorder.origin)
                raise UnsupportedOpError([UnsupportedOp("a sparse, nested or quantised tensor", place)])
            return value if isinstance(value, fake_tensor.FakeTensor) else self.literal(value)
        if isinstance(value, list | tuple):
            return type(value)([self._traced(item) for item in value])
        return value

    def literal(self, real: Tensor) -> Tensor:
        """The traced tensor for a real one."""
        if not real.is_complex():
            return self.recorder.literal(real)
        with no_dispatch():
            pairs = torch.view_as_real(real.resolve_conj())
        return complex_numbers.from_pairs(self.recorder.literal(pairs))

    def _lower(self, op: Any, args: Any, kwargs: Any) -> Any:
        operands = list(leaves([args, list(kwargs.values())]))
        if op in custom.REGISTERED:
            function = functools.partial(custom.run_registered, op)
            result = self._decompose(function, op, *with_defaults(op, args, kwargs), operands)
            if result is not NotImplemented:
                return result
        if custom.is_custom(op) and not _is_known(op):
            return self._decompose(functools.partial(custom.run_body, op), op, args, kwargs, operands)
        if complex_numbers.involved(op, operands):
            return self._lower_complex(op, args, kwargs)
        if (rule := RULES.get(op) or NAMED_RULES.get(op.name())) is not None:
            positional, named = with_defaults(op, args, kwargs)
            result = self._decompose(rule, op, positional, named, operands)
            if result is not NotImplemented:
                return result
        if op.name().startswith("aten::_foreach_"):
            return mutation.for_each(op, *with_defaults(op, args, kwargs))
        if op._schema.is_mutable and (functional := mutation.functional_form(op)) is not None:
            return mutation.apply(op, functional, *with_defaults(op, args, kwargs))
        if _is_primitive(op):
            return self.emit(op, *args, **kwargs)
        # For a composite, PyTorch 2.13's table may hold a Python function whose parameters are not the
        # schema's.
        if not is_composite(op) and (decomposition := decomposition_table.get(op)) is not None:
            result = self._decompose(decomposition, op, args, kwargs, operands)
            if result is not NotImplemented:
                return result
        if torch._C._dispatch_has_kernel(op.name()) and op._can_decompose():
            return op.decompose(*args, **kwargs)
        dynamic = torch.Tag.dynamic_output_shape in op.tags
        if self._depth:
            raise Refusal(_DATA_DEPENDENT if dynamic else f"it needs {op}, which has no lowering")
        return self._unsupported(op, args, kwargs, _DATA_DEPENDENT if dynamic else "")

    def _lower_complex(self, op: Any, args: Any, kwargs: Any) -> Any:
        self._depth += 1
        try:
            return complex_numbers.lower(op, *with_defaults(op, args, kwargs))
        except Refusal as refusal:
            if self._depth > 1:
                raise
            raise self.refusal(str(op), str(refusal)) from refusal
        finally:
            self._depth -= 1

    def _decompose(self, function: Callable[..., Any], op: Any, args: Any, kwargs: Any, operands: Any) -> Any:
        # These state their own aliasing and layout.
        transparent = _is_primitive(op) or is_composite(op) or is_view(op) or op._schema.is_mutable
        expected = None if transparent or self._depth else self._expected(op, args, kwargs, operands)
        self._depth += not is_composite(op)
        try:
            result = function(*args, **kwargs)
            if result is NotImplemented or is_view(op) or op._schema.is_mutable or is_composite(op):
                return result
            return self._as_new_memory(op, result, expected)
        finally:
            self._depth -= not is_composite(op)

    def _expected(self, op: Any, args: Any, kwargs: Any, operands: Any) -> Any:
        """What eager returns for a call, after its own checks of the operands.

        Symbolic calls are left out: PyTorch 2.13's meta kernels guard on sizes to choose between back ends.
        """
        for operand in operands:
            if isinstance(operand, SYMBOLIC_TYPES) or getattr(operand, "_has_symbolic_sizes_strides", False):
                return None
        if torch.Tag.data_dependent_output in op.tags:
            return None
        try:
            return self.infer(op, *args, **kwargs)
        except _NO_RESULT_TYPE:
            return None

    def _as_new_memory(self, op: Any, result: Any, expected: Any) -> Any:
        """A decomposition may return an operand, or a view of one, where eager returns a copy."""
        if isinstance(result, list | tuple):
            wanted = expected if isinstance(expected, list | tuple) else [None] * len(result)
            parts = [self._as_new_memory(op, *pair) for pair in zip(result, wanted, strict=True)]
            return parts if isinstance(result, list) else tuple(parts)
        if not isinstance(result, Tensor):
            return result
        result = self._traced(result)
        if expected is not None and same_shape(result.shape, expected.shape):
            return self.copy(result.to(expected.dtype), expected.stride())
        is_base = self.recorder.value(result).parent is None
        return self.copy(result, result.stride() if is_base else None)

    def _unsupported(self, op: Any, args: Any, kwargs: Any, reason: str) -> Any:
        """Records the call as it is, so that the trace can go on to find the other such calls."""
        if self._has_unknown_sizes and any(map(depends_on_data, leaves(args))):
            raise self.refusal(str(op), reason)
        try:
            result = self.infer(op, *args, **kwargs)
        except Exception as error:
            raise self.refusal(str(op), reason) from error
        usable = (
            part is None or (isinstance(part, Tensor) and not part.is_complex()) for part in leaves(result)
        )
        if op._schema.is_mutable or not all(usable):
            raise self.refusal(str(op), reason)
        sizes = (size for part in leaves(result) if part is not None for size in part.shape)
        self._has_unknown_sizes |= any(map(depends_on_data, sizes))
        return self.recorder.record(op, args, kwargs, result, reason)

    def refusal(self, name: str, reason: str) -> UnsupportedOpError:
        """The error for a call that the trace cannot get past. It lists the earlier ones too."""
        earlier = unsupported_ops(self.recorder.graph)
        if self._has_unknown_sizes:  # This call most likely only stumbles over them.
            return UnsupportedOpError(earlier)
        return UnsupportedOpError([*earlier, UnsupportedOp(name, str(self.recorder.origin), reason)])


_QUERIES = {
    aten.sym_size.default,
    aten.sym_stride.default,
    aten.sym_storage_offset.default,
    aten.sym_numel.default,
    aten.sym_size.int,
    aten.sym_stride.int,
    aten.dim.default,
    aten.is_contiguous.default,
    aten.is_contiguous.memory_format,
    aten.sym_is_contiguous.default,
}
