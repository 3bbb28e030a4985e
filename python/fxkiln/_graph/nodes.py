"""The nodes of `Graph.module` that are not primitives: computed sizes, and calls that have no lowering."""

import operator

import torch
from torch import fx

from .._base.errors import UnsupportedOp, UnsupportedOpError
from .control import all_nodes

_LIBRARY = torch.library.Library("fxkiln", "DEF")
_LIBRARY.define("size(str expression) -> SymInt")
_LIBRARY.define("real(str expression) -> float")
_LIBRARY.define("grouped_mm(Tensor rows, Tensor matrices, Tensor starts) -> Tensor")
_LIBRARY.define("put_row(Tensor rows, Tensor row, SymInt place) -> Tensor")
PUT_ROW = torch.ops.fxkiln.put_row.default
GROUPED_MM = torch.ops.fxkiln.grouped_mm.default
SIZE = torch.ops.fxkiln.size.default
REAL = torch.ops.fxkiln.real.default


def _grouped_mm(rows: torch.Tensor, matrices: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    """The rows from `starts[g]` to the next start, or to the end, are multiplied by `matrices[g]`."""
    groups = rows.tensor_split(starts[1:].tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])


_LIBRARY.impl("grouped_mm", _grouped_mm, "CPU")
_LIBRARY.impl("put_row", lambda rows, row, place: rows.select_scatter(row, 0, place), "CPU")


def unsupported_ops_error(graph: fx.Graph) -> UnsupportedOpError | None:
    """The error that lists each operation of `graph` with no lowering, if there is one."""
    return UnsupportedOpError(found) if (found := unsupported_ops(graph)) else None


def unsupported_ops(graph: fx.Graph) -> list[UnsupportedOp]:
    found: dict[UnsupportedOp, None] = {}
    for node in all_nodes(graph):
        if "unsupported" not in node.meta or node.target is operator.getitem:
            continue
        reason = node.meta["unsupported"]
        # An unsupported dtype or size spreads to every user; only its source is worth naming.
        inherited = reason and any(n.meta.get("unsupported") == reason for n in node.all_input_nodes)
        # Export asserts the range of each size that such an operation gives.
        is_consequence = found and node.target is torch.ops.aten._assert_scalar.default
        if not (inherited or is_consequence):
            found[UnsupportedOp(str(node.target), str(node.meta["fxkiln"]), reason)] = None
    return list(found)
