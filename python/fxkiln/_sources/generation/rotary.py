"""Holds still the rotary embeddings whose frequencies change once a text passes some length.

Up to that length they are constants. Past it, the keys in a cache would no longer fit, and the longest text
of a batch would change the others.
"""

import contextlib
import inspect
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock


def _changing(model: Any) -> Iterator[tuple[Any, str, int]]:
    """Each such layer, the prefix of its buffers' names, and the longest text that leaves them alone."""
    for layer in model.modules():
        kinds = getattr(layer, "rope_type", None) or {}
        for layer_type, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
            prefix = f"{layer_type}_" if layer_type else ""
            if not hasattr(layer, f"{prefix}original_inv_freq"):
                continue
            if "dynamic" in kind:
                yield layer, prefix, layer.original_max_seq_len
            elif kind == "longrope":
                parameters = layer.config.rope_parameters
                own = parameters[layer_type] if layer_type else parameters
                yield layer, prefix, own["original_max_position_embeddings"]


@contextlib.contextmanager
def held_still(model: Any) -> Iterator[int | None]:
    """Gives the longest text for which the model is then unchanged, if there is a limit."""
    changing = list(_changing(model))
    with contextlib.ExitStack() as stack:
        for layer, prefix, _ in changing:
            first = getattr(layer, f"{prefix}original_inv_freq").clone()
            stack.enter_context(mock.patch.dict(layer._buffers, {f"{prefix}inv_freq": first}))
            # The update is a decorator.
            undecorated = types.MethodType(inspect.unwrap(type(layer).forward), layer)
            stack.enter_context(mock.patch.dict(vars(layer), forward=undecorated))
        yield min((limit for _, _, limit in changing), default=None)
