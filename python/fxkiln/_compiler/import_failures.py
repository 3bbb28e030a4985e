"""Reproducers for failures of the import, which come before there is any MLIR to save."""

import sys
from collections.abc import Mapping

from .._base.errors import CompileError, Error
from .._compiler import reproducers
from .._graph.graph import Graph
from .._sources.dumps.writing import dump
from .._sources.dumps.writing.case import Case
from .importer import import_graphs


def of_import(failure: Exception, graphs: Mapping[str, Graph]) -> Error:
    """The error to raise. Its reproducer is a dump of the primitives, without any weight's value."""
    if isinstance(failure, Error):
        error = failure
    else:
        error = CompileError(f"{type(failure).__name__}: {failure}\n  stage: import")
    candidates = list(graphs.values())
    graph = next((graph for graph in candidates[:-1] if not _imports(graph)), candidates[-1])
    try:
        text = dump.text(Case.from_primitives(graph, None), runnable=False)
    except Exception as problem:  # The graph is broken in some way, of which `error` is the better account.
        error.args = (f"{error}\n  no reproducer was saved: the graph cannot be printed ({problem!r})",)
        return error
    command = [sys.executable, "-m", "fxkiln.tools.cli", "compile", "{}", "--compile-to=torch"]
    reproducers.attach(error, "input.txt", text.encode(), command)
    return error


def _imports(graph: Graph) -> bool:
    try:
        import_graphs({"main": graph})
    except Exception:
        return False
    return True
