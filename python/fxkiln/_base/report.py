"""What a compilation did. Plain data, so that it crosses the worker's process boundary."""

from dataclasses import dataclass, field

from .encodings import Encoding
from .tuning import Tuning


@dataclass(frozen=True)
class Rewrite:
    """A fusion or other rewrite that was made or, with a `reason`, declined."""

    pass_name: str
    function: str
    rule: str
    location: str
    reason: str | None = None


@dataclass(frozen=True)
class SourceOp:
    op: str
    node: str
    location: str


@dataclass(frozen=True)
class Dispatch:
    """One kernel launch. Dynamic sizes are counted at their example values."""

    function: str
    kernel: str
    kind: str
    ops: tuple[SourceOp, ...]
    flops: int
    bytes_moved: int
    at_load: bool = False
    features: tuple[str, ...] = ()  # What it needs that only some of the target's devices have.


@dataclass(frozen=True)
class PassSummary:
    """One run of a pass: how often each of its rules applied, and how many loop nests it left."""

    name: str
    applied: dict[str, int]
    declined: int
    nodes: int | None  # None outside the loop IR.

    def describe(self) -> str:
        counts = [f"{count} {rule}" for rule, count in self.applied.items()]
        counts += [f"{self.declined} declined"] if self.declined else []
        left = "" if self.nodes is None else f"nests: {self.nodes}"
        return "; ".join(filter(None, [", ".join(counts), left])) or "-"


@dataclass(frozen=True)
class Layer:
    """A product, convolution or embedding: the `precision` of its `weight`, and any `reason` for more."""

    function: str
    node: str
    location: str
    weight: str = ""
    precision: str = ""
    reason: str = ""


@dataclass
class Report:
    target: str = ""
    fused: list[Rewrite] = field(default_factory=list)
    declined: list[Rewrite] = field(default_factory=list)
    dispatches: list[Dispatch] = field(default_factory=list)
    workspace_bytes: int = 0
    notes: list[str] = field(default_factory=list)
    passes: list[PassSummary] = field(default_factory=list)
    narrowed: list[Layer] = field(default_factory=list)
    not_narrowed: list[Layer] = field(default_factory=list)
    encodings: list[Encoding] = field(default_factory=list)
    tuning: Tuning | None = None  # What `tune` found, or what `plans` gave.
