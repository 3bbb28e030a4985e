"""The part of a run that is not tensors, as versioned JSON. Saved steps and checkpoints both hold it."""

import json
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..._base import codec
from ..._base.errors import LoadError, UsageError
from .recipe import Recipe

# Version 2 is written only for what version 1 cannot say: a distributed step, or tensors that are left out.
FORMAT_VERSION = 2


@dataclass(frozen=True)
class Progress:
    recipe: Recipe
    param_groups: list[dict[str, Any]]
    batches: int = 0
    extra: Any = None
    # The CRC-32 of each frozen tensor that a checkpoint leaves out.
    left_out: dict[str, int] = field(default_factory=dict)

    def encode(self) -> str:
        return json.dumps(
            {
                "version": FORMAT_VERSION if self.left_out or self.recipe.is_distributed else 1,
                "recipe": json.loads(codec.encode(self.recipe)),
                "param_groups": _tagged(settings_of(self.param_groups)),
                "batches": self.batches,
                "extra": _tagged(self.extra),
                "left_out": self.left_out,
            }
        )

    @staticmethod
    def decode(text: str | bytes, source: str) -> "Progress":
        try:
            fields = json.loads(text)
            if (version := fields["version"]) not in (1, FORMAT_VERSION):
                raise LoadError(
                    f"{source} has training format {version}, and fxkiln reads 1 and {FORMAT_VERSION}"
                )
            recipe = codec.decode(Recipe, json.dumps(fields["recipe"]).encode())
            groups, extra = _untagged(fields["param_groups"]), _untagged(fields["extra"])
            return Progress(recipe, groups, int(fields["batches"]), extra, dict(fields.get("left_out", {})))
        except (ValueError, TypeError, KeyError) as error:
            raise LoadError(f"{source} is damaged: its description of the run cannot be read") from error


def settings_of(param_groups: Any) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in param_groups]


def _tagged(value: Any) -> Any:
    """Plain JSON would turn tuples into lists, and a scheduler's integer keys into strings."""
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_tagged(item) for item in value]
    if isinstance(value, tuple):
        return {"tuple": [_tagged(item) for item in value]}
    if isinstance(value, Mapping):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    torch = sys.modules.get("torch")
    is_array = isinstance(value, np.ndarray | np.generic) or (torch and isinstance(value, torch.Tensor))
    if is_array and value.ndim == 0:
        return _tagged(value.item())
    raise UsageError(
        f"cannot save a {type(value).__name__}: settings and `extra` may hold numbers, strings and None, "
        "in lists, tuples and dicts"
    )


def _untagged(value: Any) -> Any:
    if isinstance(value, list):
        return [_untagged(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(_untagged(value["tuple"]))
    return {_untagged(key): _untagged(item) for key, item in value["dict"]}
