"""Changes of loop variables: splitting, merging, ordering and inverting them."""

from collections.abc import Iterable, Sequence

from .expr import Rewriter
from .index import ONE, ZERO, Apply, Index, Var, exact_quotient, nonnegative, product

Substitution = dict[Var, Index]


def variables_for(shape: Sequence[Index], prefix: str = "i") -> tuple[Var, ...]:
    return tuple(Var(f"{prefix}{axis}", size) for axis, size in enumerate(shape))


def indices_of(variables: Iterable[Var]) -> tuple[Index, ...]:
    return tuple(variable.index for variable in variables)


def extents_of(variables: Iterable[Var]) -> tuple[Index, ...]:
    return tuple(variable.extent for variable in variables)


def volume(variables: Iterable[Var]) -> Index:
    return product(extents_of(variables))


def _find_split(variables: Sequence[Var], indices: Sequence[Index]) -> tuple[Var, Index, Index] | None:
    for atom in dict.fromkeys(atom for index in indices for atom in index.nested_atoms()):
        if not isinstance(atom, Apply) or atom.function not in ("div", "mod"):
            continue
        base, divisor = atom.operands
        for varying, coefficient in base.groups.items():
            if len(varying) != 1 or not isinstance(variable := varying[0], Var) or variable not in variables:
                continue
            inner = exact_quotient(divisor, coefficient)
            outer = None if inner is None else exact_quotient(variable.extent, inner)
            if inner is not None and outer is not None and ONE not in (inner, outer) and nonnegative(inner):
                return variable, outer, inner
    return None


def split_loops(variables: Sequence[Var], indices: Sequence[Index]) -> tuple[list[Var], Substitution]:
    """Splits loops where that removes a division from `indices`. Loops of one iteration are dropped."""
    loops = [variable for variable in variables if variable.extent != 1]
    substitution = {variable: variable.index for variable in variables}
    while volume(loops) != 0 and (found := _find_split(loops, indices)):
        variable, outer_extent, inner_extent = found
        outer, inner = Var(f"{variable.name}o", outer_extent), Var(f"{variable.name}i", inner_extent)
        position = loops.index(variable)
        loops[position : position + 1] = [outer, inner]
        rewrite = Rewriter({variable: outer.index * inner_extent + inner.index})
        indices = [rewrite.index(index) for index in indices]
        substitution = {old: rewrite.index(new) for old, new in substitution.items()}
    return loops, substitution


def merge_loops(variables: Sequence[Var], indices: Sequence[Index]) -> tuple[list[Var], Substitution]:
    """Joins neighbouring loops that every one of `indices` walks as one.

    The substitution keeps those indices right, and no others: it leaves single axes out of range.
    """
    runs: list[list[Var]] = []
    for variable in variables:
        if runs and all(_continues(index, runs[-1][-1], variable) for index in indices):
            runs[-1].append(variable)
        else:
            runs.append([variable])
    loops = []
    substitution: Substitution = {}
    for run in runs:
        loops.append(Var(run[-1].name, volume(run)))
        substitution |= dict.fromkeys(run, ZERO) | {run[-1]: loops[-1].index}
    return loops, substitution


def _continues(index: Index, outer: Var, inner: Var) -> bool:
    step = index.stride(inner)
    return step is not None and index.stride(outer) == step * inner.extent


def step_size(address: Index, variable: Var) -> int:
    """Roughly how far an address moves with one step of `variable`; 0 if it stays."""
    if variable not in address.variables:
        return 0
    moved = Rewriter({variable: ONE}).index(address)
    return abs(moved.example - address.example) or 2**20


def order_loops(variables: Sequence[Var], addresses: Sequence[Index]) -> list[Var]:
    """Outermost first, by the strides of `addresses`. The earlier address decides."""
    ordered = list(variables)
    for address in reversed(addresses):
        places = [place for place, variable in enumerate(ordered) if variable in address.variables]
        moving = sorted((ordered[place] for place in places), key=lambda v: -step_size(address, v))
        for place, variable in zip(places, moving, strict=True):
            ordered[place] = variable
    return ordered


def invert(
    variables: Sequence[Var], flat: Index, numel: Index, position: Index
) -> tuple[Substitution, list[Var]] | None:
    """Solves `flat`(variables) = `position`, if `flat` takes every value below `numel`.

    Returns the variables in terms of `position` and of the loops that `flat` does not depend on,
    and those loops.
    """
    loops, split = split_loops(variables, [flat])
    flat = Rewriter(split).index(flat)
    pending = {loop: flat.stride(loop) for loop in loops if loop in flat.variables}
    if len(flat.groups) != len(pending):
        return None
    solution, stride = {}, ONE
    while pending:
        loop = next((loop for loop, step in pending.items() if step == stride), None)
        if loop is None:
            return None
        del pending[loop]
        solution[loop] = position // stride % loop.extent if pending else position // stride
        stride = stride * loop.extent
    if stride != numel:
        return None
    solve = Rewriter(solution)
    free = [loop for loop in loops if loop not in solution]
    return {old: solve.index(new) for old, new in split.items()}, free


def same_index(left: Index, right: Index) -> bool:
    """True only if the two are proven equal everywhere."""
    if left == right:
        return True
    _, split = split_loops(sorted(left.variables | right.variables, key=repr), [left, right])
    rewrite = Rewriter(split)
    return rewrite.index(left) == rewrite.index(right)
