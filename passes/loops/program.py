"""One entry point at the loop level."""

from collections import defaultdict
from dataclasses import dataclass, field

from .buffer import Buffer
from .index import Index, Symbol
from .nodes import Node


@dataclass
class Program:
    name: str
    arguments: list[Buffer | Index] = field(default_factory=list)  # An Index is an integer argument.
    results: list[tuple[Buffer, tuple[Index, ...]]] = field(default_factory=list)  # With their shapes.
    updates: dict[Buffer, Buffer] = field(default_factory=dict)  # Mutated input or state -> new value.
    symbols: dict[str, Symbol] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)  # In an order that they can run in.

    @property
    def escaping(self) -> set[Buffer]:
        return {*(buffer for buffer, _ in self.results), *self.updates.values()}

    def producers(self) -> dict[Buffer, Node]:
        return {buffer: node for node in self.nodes for buffer in node.writes}

    def readers(self) -> defaultdict[Buffer, list[Node]]:
        readers = defaultdict(list)
        for node in self.nodes:
            for buffer in node.reads:
                readers[buffer].append(node)
        return readers
