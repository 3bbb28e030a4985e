"""Each small program matches eager over three calls: its results, its arguments and its buffers."""

import copy
import dataclasses
import importlib.util

import pytest
import torch
from small_programs import PROGRAMS
from torch.utils._pytree import tree_map_only

import fxkiln
from fxkiln._decompose.complex_numbers import as_pairs


def apart(name, graph):
    """Entry points share weights by name, and these must not."""
    renamed = {w.name: w.name if w.role == "seed" else f"{name}.{w.name}" for w in graph.signature.weights}
    weights = tuple(dataclasses.replace(w, name=renamed[w.name], aliases=()) for w in graph.signature.weights)
    return dataclasses.replace(
        graph,
        signature=dataclasses.replace(graph.signature, weights=weights),
        weights={new: graph.weights[old].clone() for old, new in renamed.items()},
    )


@pytest.fixture(scope="module")
def compiled():
    """The models, and one module that has them all as entry points."""
    torch.manual_seed(0)
    programs = {name: make() for name, make in PROGRAMS.items()}
    graphs = {
        name: apart(name, fxkiln.capture(model, arguments(0), dynamic_shapes=shapes))
        for name, (model, arguments, shapes) in programs.items()
    }
    return programs, fxkiln.compile(graphs, threads=2)


@pytest.mark.parametrize("name", PROGRAMS)
def test_matches_eager(name, compiled, assert_close):
    programs, module = compiled
    model, arguments, _ = programs[name]
    results = []
    for call in range(3):
        theirs = arguments(call)
        mine = copy.deepcopy(theirs)
        with torch.no_grad():
            results.append((module[name](*mine), copy.deepcopy(model(*theirs))))
        assert type(results[-1][0]) is type(results[-1][1])
        assert_close(mine, theirs, name="argument")
        for key, value in module.get_state().items():
            if key.startswith(f"{name}."):
                assert_close(value, model.get_buffer(key.removeprefix(f"{name}.")), name=key)
    for got, want in results:
        assert_close(*tree_map_only(torch.Tensor, as_pairs, (got, want)))


def test_dropout_masks_follow_the_seed():
    compiled = fxkiln.capture(torch.nn.Dropout(0.5), (torch.ones(4096),)).lower().compile()

    def masks(seed):
        torch.manual_seed(seed)
        module = compiled.load()
        return torch.stack([module(torch.ones(4096)) for _ in range(2)])

    first = masks(1)
    assert torch.equal(first, masks(1))
    assert not torch.equal(first, masks(2))
    assert not torch.equal(*first)
    assert set(first.unique().tolist()) == {0, 2}
    assert abs(first.mean() - 1) < 0.05


@pytest.mark.slow
def test_reference_cases(shared, matches_eager):
    spec = importlib.util.spec_from_file_location("cases", shared / "cases.py")
    cases = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(cases)
    names = [name for name in vars(cases) if name.startswith("case_") and name != "case_dropout_seed"]
    assert names
    for name in names:
        print(name)
        make = getattr(cases, name)
        model, arguments, shapes = make()
        if name.startswith("case_backward"):
            with pytest.raises(fxkiln.CaptureError, match="compile_step"):
                fxkiln.capture(model, arguments)
        else:
            matches_eager(model, *arguments, also=[make()[1], make()[1]], dynamic_shapes=shapes)
