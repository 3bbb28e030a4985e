"""What every pass has, whichever IR it works on."""

from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Step:
    """An entry of a target's list of passes."""

    name: str
    _: KW_ONLY
    # Whether it only improves speed, so that `--skip` may name it.
    optional: bool = False
    # Whether its rewrites merge operations, and so are listed among the report's fusions.
    fuses: bool = False
    # Another pass, to skip which is to skip this one too.
    part_of: str | None = None


@dataclass(frozen=True)
class Decline:
    """The pattern nearly matched. The reason reaches the compile report."""

    reason: str
