"""Writes a graph that reads and updates named state, by computing with FX proxies."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from ..._base.signature import TensorType
from ..._graph.specs import DTYPES, Origin


class Writer(fx.proxy.GraphAppendingTracer):
    def __init__(self, root: fx.GraphModule | None, types: Mapping[str, TensorType], label: str) -> None:
        super().__init__(fx.Graph(root))
        self.types = types
        self.doing = ""
        self._label = label
        self._state: dict[str, Any] = {}
        self._written: dict[str, Any] = {}

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        node.meta["fxkiln"] = Origin(
            node.name, f"{self._label}, {self.doing}" if self.doing else self._label, 0
        )
        return node

    def call(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return self.create_proxy("call_function", function, args, kwargs)

    def read(self, name: str) -> Any:
        if name not in self._state:
            self._state[name] = self.proxy(self.create_node("get_attr", name, (), {}, "state"))
        return self._state[name]

    def read_wide(self, name: str) -> Any:
        """In the dtype that it is updated in."""
        return self.read(name).to(self.wide_dtype(name))

    def wide_dtype(self, name: str) -> torch.dtype:
        return torch.promote_types(DTYPES[self.types[name].dtype], torch.float32)

    def write(self, name: str, value: Any) -> None:
        """Takes effect at the end, since the backward pass may still need the old value."""
        self._written[name] = value

    @property
    def written(self) -> set[str]:
        return set(self._written)

    def finish(self, results: Any) -> fx.Graph:
        for name, value in self._written.items():
            self.read(name).copy_(value)
        self.graph.output(tuple(results))
        return self.graph
