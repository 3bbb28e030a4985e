"""What to compile for, and how."""

from dataclasses import dataclass

from .._base.encodings import PRECISIONS
from .._base.errors import UsageError


@dataclass(frozen=True)
class Target:
    """`features` are what a device must have to run the module; `notes` reach the compile report."""

    kind: str
    arch: str
    features: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # For a CPU: LLVM's name for it, or "host"; and the bytes of level-2 cache that one core has.
    processor: str = ""
    cache_bytes: int = 0
    # From tuning: the key of a kernel and its plan; and the target whose plans all other kernels take.
    plans: tuple[tuple[str, str], ...] = ()
    defaults_from: str = ""

    @property
    def name(self) -> str:
        if self.kind == "cpu":
            return "cpu" if self.processor == "host" else f"cpu:{self.processor}"
        return f"{self.kind}:{self.arch}"


@dataclass(frozen=True)
class Options:
    skip: tuple[str, ...] = ()  # Optional passes to leave out.
    profile: bool = False  # Each kernel records when it starts.
    tf32: bool = False
    atomic_updates: bool = True  # Whether a failed guard leaves mutated arguments and state as they were.
    precision: str | None = None  # What the weights of products and embeddings are narrowed to.
    keep_f32: tuple[str, ...] = ()  # Patterns of the names of nodes that `precision` leaves alone.
    chain_kernels: bool = False  # Whether a CPU runs a repeated layer's short kernels in a few launches.

    def __post_init__(self) -> None:
        if self.precision is not None and self.precision not in PRECISIONS:
            raise UsageError(
                f"precision must be one of {', '.join(PRECISIONS)} or None, got {self.precision!r}"
            )
