"""Matches a checkpoint's names to a module's, where they differ only as wrappers make them differ."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from .._base.errors import LoadError

_RESPELLINGS = {"_orig_mod.": "", "LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def _respelt(name: str) -> str:
    for old, new in _RESPELLINGS.items():
        name = name.replace(old, new)
    return name


def _splits(name: str) -> Iterator[tuple[str, str]]:
    return ((name[: place + 1], name[place + 1 :]) for place, letter in enumerate(name) if letter == ".")


def matched(keys: Collection[str], weights: Sequence[Sequence[str]]) -> tuple[dict[str, str], str | None]:
    """The checkpoint's key for each name that it has under another, and a note that says how they differ.

    `weights` has all the names of each weight.
    """
    if all(any(name in keys for name in names) for names in weights):
        return {}, None
    given = {_respelt(key): key for key in keys if isinstance(key, str)}
    if len(given) < sum(isinstance(key, str) for key in keys):
        given = {key: key for key in keys if isinstance(key, str)}
    wanted = {_respelt(name): name for names in weights for name in names}
    # Each is a prefix to drop from the checkpoint's names, and one to add.
    changes = Counter((first, "") for key in given for first, rest in _splits(key) if rest in wanted)
    changes += Counter(("", first) for name in wanted for first, rest in _splits(name) if rest in given)

    def under(dropped: str, added: str) -> dict[str, str]:
        # A head's weights keep their names, since only the body is wrapped.
        keys_of = {n: dropped + n.removeprefix(added) if n.startswith(added) else n for n in wanted}
        return {wanted[name]: given[key] for name, key in keys_of.items() if key in given}

    def found(change: tuple[str, str]) -> set[int]:
        homes = under(*change)
        return {n for n, names in enumerate(weights) if any(name in homes for name in names)}

    plain = found(("", ""))
    better = {change: hits for change, _ in changes.most_common(8) if (hits := found(change)) > plain}
    best = [change for change, hits in better.items() if len(hits) == max(map(len, better.values()))]
    if len(best) > 1:
        prefixes = " and ".join(repr("".join(change)) for change in best)
        raise LoadError(
            f"the given weights fit the module in several ways, by the prefixes {prefixes}\n"
            "  try: a mapping with the module's own names"
        )
    dropped, added = best[0] if best else ("", "")
    homes = {name: key for name, key in under(dropped, added).items() if name != key}
    example = next(iter(homes.items()), None)
    return (
        homes,
        example and f"the given weights are named differently: {example[1]} is taken as {example[0]}",
    )
