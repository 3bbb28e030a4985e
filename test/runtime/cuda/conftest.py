"""Modules that the tests of CUDA's runtime share."""

import cuda_double
import pytest
import torch
from torch import nn

import fxkiln


@pytest.fixture(autouse=True)
def no_driver_errors(cuda, request):
    """IREE ignores some failures, such as that of freeing memory under no context."""
    with cuda_double.counting() as counts:
        yield
    assert counts["errors"] == 0 or "memory_is_short" in request.node.name


@pytest.fixture(scope="session")
def transformer():
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True)
    return nn.Sequential(nn.Embedding(20, 32), layer).eval().requires_grad_(False)


@pytest.fixture(scope="session")
def static_transformer(transformer, cuda):
    return fxkiln.capture(transformer, (torch.zeros(2, 8, dtype=torch.int64),)).lower(cuda).compile()


@pytest.fixture(scope="session")
def dynamic_transformer(transformer, cuda):
    example, length = torch.zeros(2, 8, dtype=torch.int64), torch.export.Dim("length")
    return fxkiln.capture(transformer, (example,), dynamic_shapes=({1: length},)).lower(cuda).compile()


@pytest.fixture(scope="session")
def lookup_for_cuda(lookup_graph, cuda):
    return lookup_graph.lower(cuda).compile()


@pytest.fixture(scope="session")
def add_one(cuda):
    sizes = ({0: torch.export.Dim("size")},)
    return fxkiln.capture(lambda x: x + 1, (torch.ones(8),), dynamic_shapes=sizes).lower(cuda).compile()
