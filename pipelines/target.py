"""What to compile for, and how."""

from dataclasses import dataclass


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
