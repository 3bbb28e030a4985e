"""The public dumps beside the checkout, compiled as saved for the CPU and compared with eager."""

import dataclasses

import numpy as np
import pytest

import fxkiln
from fxkiln._diagnose.against_eager import EagerCheck
from fxkiln._graph import ranges
from fxkiln._runtime import sampling
from fxkiln._sources.dumps import list_graphs

pytestmark = pytest.mark.slow

# What the message must name, for the dumps whose text is not enough.
INCOMPLETE = {
    "aot-qwen2-auto-functionalized.txt": r"vllm\.all_reduce.*does not hold its definition",
    "dynamo-mbart-no-shapes.txt": r"submodules that it does not define: L__self___\w+.*--shape",
}


class Compiled:
    def __init__(self, path, select=None):
        graph = fxkiln.read(path, select=select)
        self.signature, self.samples = graph.signature, ranges.samples(graph)
        missing = [weight.name for weight in graph.signature.weights if weight.name not in graph.weights]
        weights = dict(sampling.RandomWeights(graph.signature, self.samples, missing))
        self.module = fxkiln.compile(path, weights=weights, select=select)
        self._check = EagerCheck(
            dataclasses.replace(graph, weights={**graph.weights, **weights}), self.module
        )

    def inputs(self, **symbols):
        return sampling.random_inputs(self.signature, self.samples, symbols=symbols)

    def assert_matches_eager(self, inputs):
        comparisons = self._check(inputs)
        assert comparisons and [str(comparison) for comparison in comparisons if not comparison.ok] == []
        return self._check.reference


@pytest.mark.parametrize("name", ["dit_backward_repro", "swin_aot", "bloom_listing"])
def test_reference_dump(name, shared):
    compiled = Compiled(shared / "dumps" / f"{name}.txt")
    reference = compiled.assert_matches_eager(compiled.inputs())
    assert all(output.isfinite().all() and output.std() > 0 for output in reference.outputs)


def test_training_step_updates_its_inputs_three_times(shared):
    compiled = Compiled(shared / "dumps" / "bert_training.txt")
    inputs = compiled.inputs()
    for _ in range(3):
        before = [value.copy() for value in inputs]
        compiled.assert_matches_eager(inputs)
        assert all(np.isfinite(value).all() for value in inputs)
        assert sum(not np.array_equal(*pair) for pair in zip(before, inputs, strict=True)) > len(inputs) // 2


def test_one_module_serves_every_size(shared):
    compiled = Compiled(shared / "dumps" / "ffn_dynamo.txt")
    for height, width in ((34, 34), (7, 19), (68, 40)):
        inputs = compiled.inputs(s3=height, s4=width)
        compiled.assert_matches_eager(inputs)
    with pytest.raises(fxkiln.CallError, match="s3"):
        compiled.module(*(width + 1 if type(value) is int and value == width else value for value in inputs))


def test_every_graph_of_every_wild_dump(shared, subtests):
    paths = sorted((shared / "dumps" / "wild").glob("*.txt"))
    assert paths
    for path in paths:
        for info in list_graphs(path):
            with subtests.test(path.name, graph=info.index):
                if path.name in INCOMPLETE:
                    with pytest.raises(fxkiln.Error, match=INCOMPLETE[path.name]):
                        fxkiln.read(path)
                else:
                    compiled = Compiled(path, info.index)
                    compiled.assert_matches_eager(compiled.inputs())
