"""Runs samples of PyTorch's op_db through fxkiln and compares them with eager."""

import functools
import re
import warnings
from dataclasses import dataclass

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import fxkiln
from fxkiln._compiler.importer import import_graphs
from fxkiln._decompose.complex_numbers import as_pairs
from fxkiln._diagnose.compare import SINGLE_F32_OP_TOLERANCE, TOLERANCES, compare
from fxkiln._graph import trees
from fxkiln._graph.specs import DTYPES as REAL_DTYPES
from fxkiln._graph.specs import dtype_name
from fxkiln._runtime.trees import build
from fxkiln._sources.live.flat_model import quietly

DTYPES = REAL_DTYPES | {"c64": torch.complex64, "c128": torch.complex128}

MATCHES = "matches"
# The result is random or uninitialised, so only its shapes and dtypes can be compared.
UNCOMPARABLE = "uncomparable"
REFUSED = "refused"
# An fxkiln.Error that does not name the operation, or any other exception.
BROKEN = "broken"
WRONG = "wrong"
NOT_EXPORTED = "not exported"
BEST_FIRST = (NOT_EXPORTED, MATCHES, UNCOMPARABLE, REFUSED, BROKEN, WRONG)

# PyTorch leaves open which of several equal elements these give the index of.
_ANY_OF_EQUALS = ("topk", "kthvalue", "mode")
_UNINITIALISED = re.compile(r"(new_)?empty.*|resize(_as)?_")


def _invariants(left, values, right):
    """What a factorisation's choice of signs, and of a basis for equal values, leaves unchanged."""
    count = values.shape[-1]
    product = left[..., :count] * values.unsqueeze(-2) @ right[..., :count].mH
    return values, product, left.mH @ left, right.mH @ right


_UP_TO_A_BASIS = {
    "svd": _invariants,
    "linalg.svd": lambda left, values, right: _invariants(left, values, right.mH),
    "linalg.eigh": lambda values, vectors: _invariants(vectors, values, vectors),
}


@dataclass(frozen=True)
class Outcome:
    status: str
    detail: str = ""


def entries(dtype):
    return {op.full_name: op for op in op_db if DTYPES[dtype] in op.supported_dtypes("cpu")}


class _Call(torch.nn.Module):
    """One sample as a module whose arguments are the sample's tensors."""

    def __init__(self, op, sample):
        super().__init__()
        leaves, structure = pytree.tree_flatten(
            ((sample.input, *sample.args), sample.kwargs), is_leaf=lambda x: isinstance(x, torch.Size)
        )
        self.examples = lambda: tuple(leaf for leaf in leaves if isinstance(leaf, torch.Tensor))

        def run(tensors):
            given = iter(tensors)
            filled = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
            args, kwargs = pytree.tree_unflatten(filled, structure)
            return op(*args, **kwargs)

        self.run = run

    def forward(self, *tensors):
        return self.run(tensors)


def _copies(tensors, widen=False):
    """New tensors with the same layout in memory, which `as_strided` can see."""

    def copy(tensor):
        if tensor.layout != torch.strided:
            return tensor.clone()
        whole = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage()).clone()
        whole = whole.float() if widen and tensor.dtype in (torch.float16, torch.bfloat16) else whole
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tuple(copy(tensor.resolve_conj().resolve_neg()) for tensor in tensors)


class Trial:
    """One sample. `outcome` is set as soon as it is known."""

    def __init__(self, op, sample, dtype):
        self.name, self.dtype = op.full_name, dtype
        self.call = _Call(op, sample)
        self.summary = sample.summary()
        self.inputs = self.call.examples()
        self.outcome = self.graph = None
        try:
            self.want = self.call(*_copies(self.inputs))
        except Exception as error:
            self.outcome = Outcome(NOT_EXPORTED, f"eager raises {type(error).__name__}")
            return
        try:
            self.graph = fxkiln.capture(self.call, _copies(self.inputs))
            import_graphs({"main": self.graph})
        except Exception as error:
            self.fail(error)

    def fail(self, error):
        if not self._is_exported():
            self.outcome = Outcome(NOT_EXPORTED)
        elif isinstance(error, fxkiln.UnsupportedOpError):
            first = error.ops[0]
            self.outcome = Outcome(REFUSED, f"{first.name}: {first.reason or 'no lowering'}")
        elif isinstance(error, fxkiln.CaptureError) and "only dense tensors" in str(error):
            self.outcome = Outcome(REFUSED, str(error))
        else:
            self.outcome = Outcome(BROKEN, f"{type(error).__name__}: {str(error)[:400]} on {self.summary}")

    def _is_exported(self):
        try:
            with quietly():
                torch.export.export(self.call, _copies(self.inputs))
        except Exception:
            return False
        return True

    def judge(self, run):
        try:
            got = trees.flatten(run(*_copies(self.inputs)))[0]
        except Exception as error:
            return self.fail(error)
        is_random = any(weight.role == "seed" for weight in self.graph.signature.weights)
        comparable = not is_random and not _UNINITIALISED.fullmatch(self.name)
        problem = self._problem(got, trees.flatten(self.want)[0], comparable)
        if problem and self.dtype in ("f16", "bf16"):
            # The reference for half precision is eager in f32; casts and samples with a dtype have none.
            wide = trees.flatten(self.call(*_copies(self.inputs, widen=True)))[0]
            pairs = zip(wide, trees.flatten(self.want)[0], strict=True)
            problem = self._problem(
                got, [a.to(b.dtype) if torch.is_tensor(b) else b for a, b in pairs], comparable
            )
        status = WRONG if problem else MATCHES if comparable else UNCOMPARABLE
        self.outcome = Outcome(status, problem and f"{problem} on {self.summary}")

    def _problem(self, got, want, comparable):
        if len(got) != len(want):
            return f"{len(got)} results, not {len(want)}"
        if self.name in _UP_TO_A_BASIS and [x.shape for x in got] == [x.shape for x in want]:
            got, want = (_UP_TO_A_BASIS[self.name](*results) for results in (got, want))
        for index, (mine, theirs) in enumerate(zip(got, want, strict=True)):
            if not torch.is_tensor(theirs):
                mine = mine.item() if torch.is_tensor(mine) else mine
            elif theirs.is_complex() and torch.is_tensor(mine) and mine.is_complex():
                mine, theirs = as_pairs(mine), as_pairs(theirs)
            if (
                index
                and self.name in _ANY_OF_EQUALS
                and self.inputs[0].unique().numel() < self.inputs[0].numel()
            ):
                mine, theirs = torch.zeros_like(mine), torch.zeros_like(theirs)
            if not comparable and torch.is_tensor(theirs) and torch.is_tensor(mine):
                mine, theirs = torch.zeros_like(mine), torch.zeros_like(theirs)
            kinds = (self.dtype, dtype_name(getattr(theirs, "dtype", None)))
            tolerance = max(
                SINGLE_F32_OP_TOLERANCE if kind == "f32" else TOLERANCES.get(kind, 0) for kind in kinds
            )
            comparison = compare(f"result {index}", mine, theirs, tolerance or SINGLE_F32_OP_TOLERANCE)
            if not comparison.ok:
                return str(comparison)
        return ""


def trials(op, dtype, count):
    """Up to `count` samples, spread evenly from the first to the last."""
    torch.manual_seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = list(op.sample_inputs("cpu", DTYPES[dtype]))
        picked = sorted({round(i * (len(samples) - 1) / max(count - 1, 1)) for i in range(count)})
        return [Trial(op, samples[index], dtype) for index in picked if samples]


def _evaluate(graph, *tensors):
    outputs = graph.evaluate([as_pairs(tensor) for tensor in tensors]).outputs
    return build(graph.signature.output_tree, iter(outputs))


def run_in_eager(batch):
    """Runs each graph's primitives in PyTorch, which tests the decompositions alone."""
    for trial in batch:
        if trial.outcome is None:
            trial.judge(functools.partial(_evaluate, trial.graph))


def run_compiled(batch, target):
    """Compiles the batch as the entry points of one module, and halves it to find a graph that fails."""
    batch = [trial for trial in batch if trial.outcome is None]
    if not batch:
        return
    try:
        graphs = {f"sample{index}": trial.graph for index, trial in enumerate(batch)}
        module = fxkiln.compile(graphs, target=target, cache=False, threads=2)
    except fxkiln.Error as error:
        if len(batch) == 1:
            return batch[0].fail(error)
        run_compiled(batch[: len(batch) // 2], target)
        return run_compiled(batch[len(batch) // 2 :], target)
    for name, trial in zip(graphs, batch, strict=True):
        trial.judge(module[name])


def worst(batch):
    outcomes = [trial.outcome for trial in batch] or [Outcome(NOT_EXPORTED, "no samples")]
    return max(outcomes, key=lambda outcome: BEST_FIRST.index(outcome.status))
