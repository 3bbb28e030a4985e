"""The first stage: what every source becomes."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .._base.signature import Signature

if TYPE_CHECKING:
    from torch import fx

    from .._stages import Lowered
    from .eager import Reference


@dataclass(frozen=True, eq=False)
class Graph:
    """A functional graph of primitive ATen operations, its signature and its weights.

    The placeholders of `module` and `original` are the non-constant inputs, then the weights.
    `module` returns the tensor outputs, then the new values of mutated inputs and of mutated weights.
    `original` is the source as eager runs it on the CPU: it mutates in place and returns every output.
    """

    signature: Signature
    module: "fx.GraphModule" = field(repr=False)
    original: "fx.GraphModule" = field(repr=False)
    weights: Mapping[str, Any] = field(repr=False)
    source: str = "<graph>"
    assumptions: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    example_inputs: tuple[Any, ...] | None = field(default=None, repr=False)

    def lower(self, target: str = "cpu", **options: Any) -> "Lowered":
        """Runs the passes for `target`. The graph is unchanged."""
        from .._stages import lower

        return lower(self, target=target, **options)

    def reference(self, inputs: Sequence[Any], weights: Mapping[str, Any] | None = None) -> "Reference":
        """Eager's results for the flat, non-constant `inputs`, computed in f32 for a graph in half precision.

        `weights` take precedence over the graph's own. Neither they nor the inputs are changed.
        """
        from .eager import run_original

        return run_original(self.signature, self.original, self.module, inputs, self._with(weights))

    def evaluate(self, inputs: Sequence[Any], weights: Mapping[str, Any] | None = None) -> "Reference":
        """As `reference`, but from the primitives and in their own dtypes."""
        from .eager import run_primitives

        return run_primitives(self.signature, self.module, inputs, self._with(weights))

    def _with(self, weights: Any) -> Mapping[str, Any]:
        return self.weights if weights is None else ChainMap(weights, self.weights)  # type: ignore[arg-type]
