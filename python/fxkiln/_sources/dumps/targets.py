"""The allow-list: from the spelling of an operation to a callable.

Only tensor and scalar arithmetic is reachable. No name is ever imported or followed attribute by
attribute, and an operation from another library is reported, never called, unless the user has registered
a decomposition for it.
"""

import math
import operator
import re
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F

from ..._decompose import custom
from .brackets import words
from .equivalents import EQUIVALENTS


def _named(module: Any, names: str) -> dict[str, Callable[..., Any]]:
    return {name: getattr(module, name) for name in names.split() if hasattr(module, name)}


_OPERATORS = _named(
    operator,
    """add sub mul truediv floordiv mod pow lshift rshift and_ or_ xor matmul eq ne lt le gt ge is_ is_not
    neg pos invert not_ abs getitem setitem iadd isub imul itruediv ifloordiv imod ipow ilshift irshift
    iand ior ixor""",
)
_MATH = _named(math, "ceil floor trunc sqrt exp log log2 log10 pow sin cos tan tanh prod")
_BUILTINS: dict[str, Callable[..., Any]] = {
    "getattr": getattr,
    "len": len,
    "tuple": tuple,
    "abs": operator.abs,
    "pow": operator.pow,
    "round": round,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "int": torch.sym_int,
    "float": torch.sym_float,
}
_TORCH = _named(
    torch,
    """sym_float sym_int sym_max sym_min sym_not sym_ite sym_sum sym_sqrt _sym_sqrt _check _check_is_size
    _assert tensor as_tensor finfo iinfo is_floating_point is_tensor numel unique""",
)
_MODES: dict[str, Callable[..., Any]] = {
    "torch._C._set_grad_enabled": torch._C._set_grad_enabled,
    "torch.amp.autocast_mode._enter_autocast": torch.amp.autocast_mode._enter_autocast,
    "torch.amp.autocast_mode._exit_autocast": torch.amp.autocast_mode._exit_autocast,
    # How Dynamo spells `vmap`. PyTorch batches the calls between these before they are traced.
    **{
        f"torch._C._functorch.{name}": getattr(torch._C._functorch, name)
        for name in words("_vmap_increment_nesting _vmap_decrement_nesting _add_batch_dim _remove_batch_dim")
    },
}
_METHODS = frozenset(
    words(
        """float half double bfloat16 long int short byte char bool type cpu cuda to size dim ndimension numel
    nelement stride element_size contiguous new_tensor requires_grad_ __getitem__ __setitem__ __eq__
    __ne__ __and__ __or__ __invert__ __neg__ __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__
    __truediv__ __matmul__"""
    )
)
ATTRIBUTES = frozenset(
    words(
        """T mT H mH shape dtype device ndim data real imag values indices min max eps tiny is_cuda
    requires_grad"""
    )
)
# ATen operations that reach files, streams, raw storage or the autograd engine.
_OUTSIDE_THE_GRAPH = re.compile(
    r"from_file|save|load|_?print|warn|_?backward|set_?|set_data|resize_?|resize_as_?|_resize_output_?"
    r"|record_stream|_?pin_memory|is_pinned|retain_grad|wait"
    r"|_(?:cufft|test|foobar|make_dual|unpack_dual|fw_primal|nested)\w*"
    r"|\w*(?:sparse|mkldnn|fbgemm|nnpack|quantized_)\w*"
)
_EDGE_DIALECT = re.compile(
    r"executorch[._]exir[._]dialects[._]edge[._]_ops[._](aten|quantized_decomposed|dim_order_ops)[._]"
    r"(\w+?)(?:\.(\w+))?"
)
_OVERLOAD_SUFFIX = re.compile(
    r"(\w+?)_(default|Tensor\w*|Scalar\w*|int|dims?|dim_IntList|self|vec|correction|start_step)"
)
_TABLE_TARGET = re.compile(
    r"<(built-in function|built-in method|function) (\w++)(?: of type object)?(?: at \w++)?>"
)


def function(spelling: str) -> Callable[..., Any] | None:
    """None if the operation is unknown or not allowed."""
    spelling = canonical(spelling)
    owner, _, name = spelling.rpartition(".")
    if spelling.startswith("torch.ops."):
        return _registered(*spelling.split(".", 4)[2:])
    if spelling in _MODES:
        return _MODES[spelling]
    if owner in ("", "operator", "math"):
        return {"": _BUILTINS, "operator": _OPERATORS, "math": _MATH}[owner].get(name)
    if owner == "torch.nn.functional":
        return _functional(name)
    if owner == "torch" and name in _TORCH:
        return _TORCH[name]
    if owner == "torch.Tensor" and is_method(name):
        return getattr(torch.Tensor, name)  # type: ignore[no-any-return]
    return _binding(owner, name)


def is_mode(spelling: str) -> bool:
    """Whether the operation changes how later ones run, or has a meaning only after such a change."""
    return canonical(spelling) in _MODES


def is_method(name: str) -> bool:
    return name in _METHODS or (
        _packet("aten", name) is not None and callable(getattr(torch.Tensor, name, None))
    )


def canonical(spelling: str) -> str:
    """One spelling for each of the ways in which the printers name an operation."""
    if table := _TABLE_TARGET.fullmatch(spelling):
        if table[2] in ("_set_grad_enabled", "_log_api_usage_once"):
            return f"torch._C.{table[2]}"
        if table[2] in ("_enter_autocast", "_exit_autocast"):
            return f"torch.amp.autocast_mode.{table[2]}"
        owners = {
            "built-in function": (
                "operator.",
                "",
                "torch._C._nn.",
                "math.",
                "torch._C._linalg.",
                "torch._C._special.",
            ),
            "built-in method": ("torch.",),
            "function": ("torch.nn.functional.", "torch."),
        }[table[1]]
        return next((owner + table[2] for owner in owners if function(owner + table[2])), spelling)
    if edge := _EDGE_DIALECT.fullmatch(spelling):
        parts = None if edge[3] else _OVERLOAD_SUFFIX.fullmatch(edge[2])
        return ".".join(["torch.ops", edge[1], *filter(None, parts.groups() if parts else edge.groups()[1:])])
    spelling = re.sub(
        r"^(?:torch\._ops\.|(?=(?:aten|prims|higher_order|quantized_decomposed)\.))", "torch.ops.", spelling
    )
    spelling = re.sub(r"^(math|operator|_operator)_(?=[a-z])", r"\1.", spelling)
    spelling = re.sub(r"^(?:F|nn\.functional)\.", "torch.nn.functional.", spelling)
    spelling = re.sub(r"^torch\.(?:functional|_VF|_C\._VariableFunctions(?:Class)?)\.", "torch.", spelling)
    spelling = re.sub(r"^torch\._functorch\.(?:predispatch|vmap)\.", "torch._C._functorch.", spelling)
    spelling = spelling.replace("torch._refs.tensor", "torch.tensor")
    return spelling.removeprefix("builtins.").replace("_operator.", "operator.")


def base_name(target: str) -> str:
    """ "add" for torch.ops.aten.add_.Tensor, torch.add, operator.add and the method add."""
    spelling = canonical(target)
    parts = spelling.split(".")
    name = parts[3] if spelling.startswith("torch.ops.") and len(parts) > 3 else parts[-1]
    return name if name.endswith("__") else name.removesuffix("_")


@cache
def _registered_names() -> frozenset[str]:
    """What the dispatcher knows. This leaves out TorchScript's own builtins, such as aten::save."""
    return frozenset(name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names())


@cache
def _packet(namespace: str, name: str) -> Any:
    if namespace not in ("aten", "prims") or _OUTSIDE_THE_GRAPH.fullmatch(name):
        return None
    if name.startswith("inductor_") or name in ("fma", "prepare_softmax_online") or "_low_memory" in name:
        import_module("torch._inductor.inductor_prims")  # Slow, so only for graphs that need its prims.
        return getattr(torch.ops.prims, name, None) if namespace == "prims" else None
    known = f"{namespace}::{name}" in _registered_names()
    return getattr(getattr(torch.ops, namespace), name, None) if known else None


def _registered(namespace: str, name: str = "", overload: str = "") -> Callable[..., Any] | None:
    # The user vouches for an operation by giving it a decomposition.
    vouched = (op.overloadpacket for op in custom.REGISTERED if op._schema.name == f"{namespace}::{name}")
    packet = _packet(namespace, name) or next(vouched, None)
    if packet is None:
        return EQUIVALENTS.get((namespace, name))
    # Without an overload, or with one that has since been merged away, the arguments decide.
    return getattr(packet, overload) if overload in packet.overloads() else packet  # type: ignore[no-any-return]


def _functional(name: str) -> Callable[..., Any] | None:
    found = vars(F).get(name)
    module = getattr(found, "__module__", None)
    if getattr(found, "__name__", None) is None or isinstance(found, type) or not callable(found):
        return None
    if module in ("torch", "torch._C._nn"):
        return _binding(module, found.__name__)
    is_own = module == "torch.nn.functional" and not re.match(
        r"_(?!max_pool|adaptive_max|threshold)|assert", name
    )
    return found if is_own else None


def _binding(owner: str, name: str) -> Callable[..., Any] | None:
    """A Python binding of an allowed ATen operation."""
    modules = {
        "torch": (torch, ""),
        "torch._C._nn": (torch._C._nn, ""),
        "torch._C._linalg": (vars(torch._C)["_linalg"], ""),
        "torch._C._special": (vars(torch._C)["_special"], ""),
        "torch._C._fft": (vars(torch._C)["_fft"], ""),
        "torch.linalg": (torch.linalg, "linalg_"),
        "torch.special": (torch.special, "special_"),
        "torch.fft": (torch.fft, "fft_"),
    }
    module, prefix = modules.get(owner, (None, ""))
    found = vars(module).get(name) if module and _packet("aten", prefix + name) is not None else None
    return found if callable(found) else None
