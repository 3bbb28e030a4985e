"""Functions that make a module's constants apart from using them, so that several loads can share one copy.

- `__map()` gives a view of each large weight that kernels read as it is stored.
- `__pack(mapped...)` gives views of the blocks with all else: small weights, and what is made of weights.
- `__adopt(mapped..., blocks...)` makes those the module's. They may come from another load, or from a file.

A caller that does none of this, as IREE's own tools do not, has it done by its first call.
"""

from collections.abc import Sequence

from .commands import ON, CommandWriter, Global, Resource
from .launches import Library
from .loading import REQUIRE, Loader

_VIEW = "!hal.buffer_view"
_KEPT_APART = "attributes {inlining_policy = #util.inline.never}"


def constant_functions(library: Library, loader: Loader) -> list[str]:
    mapping, packing, adopting = (CommandWriter(library) for _ in range(3))
    mapped, both = loader.mapped, [*loader.mapped, *loader.blocks]
    resources = loader.write_packing(packing, _imported(packing, mapped))
    for stored, resource in _imported(adopting, both).items():
        adopting.store_global(stored.name, resource)
    adopting.line(f"util.global.store {adopting.constant(True, 'bool')}, @__has_constants : i1")
    return [
        "util.global private mutable @__has_constants = false",
        _function(mapping, "__map", 0, loader.write_mapping(mapping)),
        _function(packing, "__pack", len(mapped), resources),
        _function(adopting, "__adopt", len(both), {}),
        _requiring(CommandWriter(library), len(mapped), len(loader.blocks)),
    ]


def _imported(w: CommandWriter, homes: Sequence[Global]) -> dict[Global, Resource]:
    resources = {}
    for number, home in enumerate(homes):
        resource = resources[home] = Resource(w.fresh(), home.lifetime, w.constant(home.size))
        source = f"%view{number} : {_VIEW} -> tensor<{home.size}xi8>"
        w.line(f"{resource.name} = stream.tensor.import {ON} {source} in {resource.sized}")
    return resources


def _types(count: int) -> str:
    return ", ".join([_VIEW] * count)


def _function(w: CommandWriter, name: str, count: int, results: dict[Global, Resource]) -> str:
    views = [w.export(resource, [home.size], "u8") for home, resource in results.items()]
    parameters = ", ".join(f"%view{number}: {_VIEW}" for number in range(count))
    returned = f"util.return {', '.join(views)} : {_types(len(views))}" if views else "util.return"
    head = f"util.func public @{name}({parameters}) -> ({_types(len(views))}) {_KEPT_APART}"
    return f"{head} {{\n{w.text}\n{returned}\n}}"


def _requiring(w: CommandWriter, mapped: int, blocks: int) -> str:
    """A function, and not a branch in its callers: IREE 3.14 would move their loads of globals above that."""

    def call(name: str, views: Sequence[str], count: int) -> list[str]:
        results = w.fresh()
        text = f"util.call @{name}({', '.join(views)}) : ({_types(len(views))}) -> ({_types(count)})"
        w.line(f"{results}:{count} = {text}" if count else text)
        return [f"{results}#{number}" for number in range(count)]

    has = w.op("util.global.load @__has_constants : i1", "bool")
    with w.when(w.op(f"arith.xori {has}, {w.constant(True, 'bool')} : i1", "bool")):
        views = call("__map", [], mapped)
        call("__adopt", [*views, *call("__pack", views, blocks)], 0)
    return f"util.func private {REQUIRE}() -> i1 {_KEPT_APART} {{\n{w.text}\nutil.return {has} : i1\n}}"
