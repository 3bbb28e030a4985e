"""Runs a Graph's source in eager PyTorch on the random values that the compiled module draws.

Only the random operations themselves are computed by our rules. All else is eager's own.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from .._base.errors import CallError
from .._graph.graph import Graph
from .._graph.recurrences import CELLS
from .._graph.specs import RANDOM_STATE
from . import mutation
from .dispatch import is_composite, with_defaults
from .registry import RULES
from .rules import random
from .state import DRAWS, Draws

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, F.scaled_dot_product_attention)


def with_same_draws(graph: Graph) -> Any:
    """What to call in place of `graph.original`."""
    names = [weight.name for weight in graph.signature.weights]
    if RANDOM_STATE not in names:
        # Unlike a call of the module, this prints no traceback before it raises.
        return _Replay(graph.original, torch.empty(0)).run

    def run(*arguments: Any) -> Any:
        state = arguments[names.index(RANDOM_STATE) - len(names)]
        results = _Replay(graph.original, state).run(*arguments)
        random.advance(state)
        return results

    return run


class _Replay(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, state: Tensor) -> None:
        super().__init__(module)
        self.extra_traceback = False
        self._state = state

    def run_node(self, n: fx.Node) -> Any:
        with self._drawing(n) if "draws" in n.meta else contextlib.nullcontext():
            value = super().run_node(n)
        is_branch = n.op == "get_attr" and isinstance(value, fx.GraphModule)
        return _Replay(value, self._state).run if is_branch else value

    @contextlib.contextmanager
    def _drawing(self, node: fx.Node) -> Iterator[None]:
        numbers, dtypes = node.meta["draws"]
        token = DRAWS.set(draws := Draws(self._state, numbers.start, dtypes))
        try:
            # Below autograd, composite operations arrive whole, as they do in the trace.
            with torch._C._AutoDispatchBelowAutograd(), _OwnRandomOperations():
                yield
        finally:
            DRAWS.reset(token)
        # Eager draws nothing for a probability of 0 or 1, which a module may only learn at run time.
        if draws.count != numbers.stop and not (draws.count == numbers.start and node.target in _DROPOUTS):
            raise CallError(f"eager cannot be given the random values of {node.meta['fxkiln']}")


class _OwnRandomOperations(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        positional, named = with_defaults(func, args, kwargs)
        with self:
            if getattr(RULES.get(func), "__module__", None) == random.__name__:
                result = RULES[func](*positional, **named)
                if result is not NotImplemented:
                    return result
            if func.overloadpacket.__name__ in CELLS and func._overloadname == "input":
                result = random.layers_with_dropout(func, *positional)
                if result is not NotImplemented:
                    return result
            if is_composite(func):
                return func.decompose(*args, **kwargs)
            if torch.Tag.nondeterministic_seeded in func.tags:
                if func._schema.is_mutable and (functional := mutation.functional_form(func)):
                    out = named.pop("out", positional[0])
                    return out.copy_(functional(*positional, **named))
                if func in RULES:
                    return RULES[func](*positional, **named)
                if func in decomposition_table:
                    return decomposition_table[func](*args, **kwargs)
        return func(*args, **kwargs)
