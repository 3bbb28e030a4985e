"""Lists what fxkiln offers: names with their parameters and attributes, and the commands' flags.

Inputs/interface.txt is what this script printed under release 0.1.0.
"""

import argparse
import contextlib
import inspect
import tempfile
from pathlib import Path
from unittest import mock

import torch
from released_models import batch, classifier, loss_fn

import fxkiln
from fxkiln.tools import cli, opt

INPUTS = Path(__file__).with_name("Inputs")
_PROTOCOLS = {"__call__", "__getitem__", "__array__", "__dlpack__", "__dlpack_device__"}


def _parameters(function):
    """Each by name, by position if it has one, and with its default; and how many have none."""
    facts, required = [], 0
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        spelt = str(parameter.replace(annotation=parameter.empty))
        by_position = parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
        facts.append(f"{position}:{spelt}" if by_position else spelt)
        required += parameter.default is parameter.empty and not spelt.startswith("*")
    return [*facts, f"needs:{required}"]


def _objects():
    """One of each kind that a user can get hold of."""
    layer = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU())
    graph = fxkiln.capture(layer, (torch.ones(2, 4),), dynamic_shapes=({0: torch.export.Dim("n")},))
    inputs, signature, lowered = [torch.ones(2, 4)], graph.signature, graph.lower()
    compiled, report = lowered.compile(), lowered.report
    module = compiled.load()
    model, optimizer = classifier()
    step = fxkiln.compile_step(model, loss_fn, optimizer, batch(0))
    yield from (graph, graph.reference(inputs), signature, signature.input_tree, signature.inputs[0].type)
    yield from (signature.inputs[0], signature.outputs[0], signature.weights[0], signature.symbols[0])
    yield from (lowered, report, report.dispatches[-1], report.dispatches[-1].ops[0])
    attention = fxkiln.capture(
        torch.nn.functional.scaled_dot_product_attention, torch.ones(3, 1, 2, 16, 16).unbind()
    )
    yield attention.lower().report.fused[0]
    yield from (compiled, module, module["main"], module.to_device(inputs[0]), fxkiln.ReadError("reason"))
    with tempfile.TemporaryDirectory() as folder:
        step.save(Path(folder, "step.vmfb"))
        yield fxkiln.load_step(Path(folder, "step.vmfb"))
    yield fxkiln.read_checkpoint(INPUTS / "checkpoint.irpa")
    try:
        fxkiln.compile(torch.linalg.eigvals, [torch.eye(2)])
    except fxkiln.UnsupportedOpError as error:
        yield from (error, error.ops[0])


def _members(value):
    kind = type(value)
    inherited = dir(Exception) if isinstance(value, Exception) else dir(tuple) * isinstance(value, tuple)
    names = [name for name in dir(value) if name not in inherited and (name[0] != "_" or name in _PROTOCOLS)]
    yield kind.__name__, names
    for name in names:
        if inspect.isfunction(getattr(kind, name, None)):
            yield f"{kind.__name__}.{name}", _parameters(getattr(value, name))


def _parser_of(program):
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", autospec=True) as parse,
        contextlib.suppress(SystemExit),
    ):
        parse.side_effect = SystemExit
        program([])
    return parse.call_args.args[0]


def _flags(name, parser):
    yield name, [flag for action in parser._actions for flag in action.option_strings]
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command, inner in action.choices.items():
                yield from _flags(f"{name} {command}", inner)


def offered():
    """Facts, none of which holds a space, by the name of what they describe."""
    facts = {"import fxkiln": [*fxkiln.__all__]}
    for name in fxkiln.__all__:
        value = getattr(fxkiln, name)
        if inspect.isfunction(value):
            facts[f"fxkiln.{name}"] = _parameters(value)
        elif issubclass(value, fxkiln.Error):
            bases = [base.__name__ for base in value.__mro__[1:-2]]
            facts[f"fxkiln.{name}"] = [*bases, f"exit_status={value.exit_status}"]
    for value in _objects():
        facts.update(_members(value))
    for name, program in {
        "fxkiln": cli.main,
        "fxkiln-compile": cli.compile_main,
        "fxkiln-opt": opt.main,
    }.items():
        facts.update(_flags(name, _parser_of(program)))
    return facts


if __name__ == "__main__":
    for name, facts in offered().items():
        print(f"{name}: {' '.join(facts)}")
