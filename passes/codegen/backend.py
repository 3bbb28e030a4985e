"""What a target supplies to the scheduler and to the host program."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from ..loops.buffer import Buffer
from ..loops.index import Index, Symbol
from ..loops.nodes import Node, Plan

# The device's worker count, which the host asks for at load. A kernel's grid may use it.
THREADS = Symbol("threads.count", 1, 4)
# How many steps one call of a loop's body takes.
STEPS = Symbol("steps.count", 1, 256)


@dataclass(frozen=True)
class Kernel:
    """`source` is a func.func from its parameter list on; kernels with equal sources are shared.

    Its parameters are a binding for each of `buffers`, then an i32 for each of `scalars`. Where those
    would be too many, it has a `table` among its buffers instead, which the host fills with them.
    """

    kind: str
    source: str
    buffers: tuple[Buffer, ...]
    written: frozenset[Buffer]
    scalars: tuple[Index, ...]
    grid: tuple[Index, ...]
    table: Buffer | None = None
    features: tuple[str, ...] = ()  # What it needs that only some of the target's devices have.


@dataclass(frozen=True)
class Site:
    """Where in its program a kernel runs."""

    status: Buffer | None = None  # None if the program has no guards.
    code: int = 0  # What a Check writes to `status` when it fails.
    timeline: Buffer | None = None  # When profiling: where the kernel records its start and end.
    claims: Buffer | None = None  # Counters by which threads divide the work. None at load.


class Backend(Protocol):
    @property
    def device(self) -> str:
        """IREE's name for the kind of device."""

    @property
    def device_attribute(self) -> str:
        """How a module declares its device."""

    @property
    def parallelism(self) -> int:
        """How many independent rows it takes to keep the device busy."""

    @property
    def claim_words(self) -> int:
        """How many zeroed 64-bit words the kernels of a call need to divide their work."""

    @property
    def products_pad(self) -> bool:
        """Whether a product reads a padded operand as fast as it would a copy that holds the padding."""

    @property
    def slides_windows(self) -> bool:
        """Whether a depthwise convolution has a kernel of its own, for which it must stay a reduction."""

    @property
    def atomic_updates(self) -> bool:
        """Whether an update in place must wait for every guard."""

    def candidates(self, node: Node) -> Iterator[Plan]:
        """At least one plan, the best first. Each gives a correct kernel."""

    def check_plan(self, node: Node) -> None:
        """Raises UsageError unless the node has a plan that works. So does `generate`."""

    def generate(self, node: Node, site: Site) -> Kernel: ...

    def is_worth_chaining(self, node: Node) -> bool:
        """Whether it is so short that it had better share a launch with its neighbours."""

    def generate_chain(self, nodes: Sequence[tuple[Node, Site]]) -> Kernel | None:
        """One kernel that runs the nodes in turn, if one can."""

    def generate_steps(
        self, nodes: Sequence[tuple[Node, Site]], step: Symbol | None, flag: Buffer | None
    ) -> Kernel | None:
        """One kernel that runs the nodes `STEPS` times, if that is quicker than launching each.

        It counts up from `step`, or else does nothing once `flag` is zero.
        """
