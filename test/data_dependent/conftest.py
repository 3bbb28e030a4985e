import pytest
from torch.utils._pytree import tree_leaves

import fxkiln


@pytest.fixture
def check_calls(assert_close):
    """Compiles the cases as the entry points of one module, and compares each of their calls with eager."""

    def check(cases, target="cpu", **options):
        graphs = {name: fxkiln.capture(function, calls[0]) for name, (function, calls) in cases.items()}
        module = fxkiln.compile(graphs, target=target, **options)
        for name, (_, calls) in cases.items():
            results = [module[name](*call) for call in calls]
            for call, got in zip(calls, results, strict=True):
                # A call of the function would have Dynamo compile each of its branches and loops again.
                assert_close(tree_leaves(got), graphs[name].reference(call).outputs, name=name)
        return module

    return check
