"""Complex tensors, traced as pairs of real ones."""

from typing import Any


def involved(op: Any, operands: list[Any]) -> bool:
    return False


def lower(op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
    return NotImplemented
