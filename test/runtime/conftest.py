"""Modules that several files of runtime tests share."""

import pytest
import torch
from torch import nn

import fxkiln


class Lookup(nn.Module):
    """Has all that a runtime must guard: dynamic sizes, indices, weights, state and a mutated input."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)
        self.project = nn.Linear(4, 4)
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("offset", torch.arange(4.0), persistent=False)

    def forward(self, ids, total):
        rows = self.project(self.table(ids + 1)) + self.offset
        self.calls += 1
        total += rows
        return rows


@pytest.fixture(scope="session")
def make_lookup():
    def make(seed=0):
        torch.manual_seed(seed)
        return Lookup()

    return make


@pytest.fixture(scope="session")
def lookup_graph(make_lookup):
    rows = torch.export.Dim("rows", max=64)
    example = torch.tensor([0, 1, 2]), torch.zeros(3, 4)
    return fxkiln.capture(make_lookup(), example, dynamic_shapes=({0: rows}, {0: rows}))


@pytest.fixture(scope="session")
def lookup_compiled(lookup_graph):
    return lookup_graph.lower().compile()


@pytest.fixture
def lookup(lookup_compiled):
    return lookup_compiled.load(threads=2)


@pytest.fixture
def saved(lookup_compiled, tmp_path):
    """The path of a fresh copy on disk."""
    lookup_compiled.save(path := tmp_path / "lookup.vmfb")
    return path
