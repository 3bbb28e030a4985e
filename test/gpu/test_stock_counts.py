"""Stock IREE's dispatches and bytes are counted as fxkiln's are."""

import torch

import fxkiln
from fxkiln._diagnose.bench.subject import Workload
from fxkiln.pipelines import parse_target
from gpu_check.stock import Traffic, stock_traffic


def test_a_lookup_counts_only_the_rows_that_it_reads():
    ids = torch.arange(8)
    graph = fxkiln.capture(torch.nn.Embedding(1000, 32), (ids,))
    lookup = Traffic(1, 8 * 8 + 2 * 8 * 32 * 4)
    assert stock_traffic(Workload(graph, [ids]), parse_target("cuda:sm_80")) == lookup
    assert graph.lower("cuda:sm_80").report.dispatches[-1].bytes_moved == lookup.bytes_moved
