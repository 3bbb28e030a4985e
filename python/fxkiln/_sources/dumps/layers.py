"""Standard layers, rebuilt without weights from the reprs in print(gm) and in repros."""

import ast
import re
from collections.abc import Iterator, Mapping
from itertools import islice

import torch

from ..._base.errors import ReadError
from . import brackets, limits
from .fx_code.blocks import Function
from .literals import excerpt, literal, parse_python
from .program import Layer, SourceProgram, abridged

_LAYER_NAMES = re.compile(
    r"Linear|Bilinear|Identity|Embedding|Flatten|Unflatten|Conv(?:Transpose)?[123]d|(?:Batch|Instance)Norm[123]d"
    r"|(?:Layer|Group|RMS|LocalResponse)Norm|(?:Adaptive)?(?:Max|Avg)Pool[123]d|Dropout(?:[123]d)?|Fold|Unfold"
    r"|(?:Zero|Constant|Reflection|Replication|Circular)Pad[123]d|Upsample|Upsampling(?:Nearest|Bilinear)2d"
    r"|Pixel(?:Shuffle|Unshuffle)|ChannelShuffle|(?:Leaky|P)?ReLU|ReLU6|[CGS]?ELU|SiLU|GLU|Mish|Tanh|Tanhshrink"
    r"|(?:Log)?(?:Sigmoid|Softmax)|Soft(?:plus|sign|min|shrink|max2d)|Hard(?:tanh|swish|sigmoid|shrink)|Threshold"
    r"|(?:MSE|L1|CrossEntropy|NLL|BCE|BCEWithLogits|SmoothL1|Huber)Loss|EmbeddingBag|RReLU"
    r"|(?:Feature)?AlphaDropout|MaxUnpool[123]d|LPPool[123]d|(?:RNN|LSTM|GRU)(?:Cell)?"
)
# What a layer's repr leaves out although it changes the result.
_UNPRINTED = {
    r"AvgPool[123]d": ("ceil_mode", "count_include_pad"),
    r"Upsample\(.*(?:linear|cubic).*": ("align_corners",),
    r"\w+Loss": ("reduction",),
    r"HuberLoss": ("delta",),
    r"EmbeddingBag": ("include_last_offset",),
    r"RNN\(": ("nonlinearity",),
}
_TREE_ENTRY = re.compile(r"\(([\w-]++)\): (?:\d++ x )?(.+)")
_LARGEST_REPEAT = 1000


def read_module_tree(function: Function, program: SourceProgram) -> None:
    """Reads the tree above the code from its last line up, since brackets tell the nesting."""
    found: list[list[tuple[str, Layer]]] = []
    for _, number, text in islice(
        function.source.preceding(function.start, function.context_start), limits.NODES
    ):
        text = text.strip()
        entry = _TREE_ENTRY.fullmatch(text)
        if not text or text.startswith("torch.fx._symbolic_trace.wrap"):
            continue
        if text == ")" and len(found) < limits.NESTING:
            found.append([])
        elif not found:
            return
        elif entry and entry[2].endswith("(") and len(found) > 1:
            inner = found.pop()
            found[-1] += [(f"{name}.{path}", layer) for name in _names(entry[1]) for path, layer in inner]
        elif entry:
            found[-1] += [(name, Layer(entry[2], number)) for name in _names(entry[1])]
        elif text.endswith("("):
            program.layers.update(found[0])
            return
        if found and len(found[-1]) > limits.NODES:
            raise ReadError(f"the module tree has more than {limits.NODES:,} entries", line=number)


def _names(key: str) -> list[str]:
    span = re.fullmatch(r"(\d{1,6})-(\d{1,6})", key)
    return [str(i) for i in range(int(span[1]), int(span[2]) + 1)[:_LARGEST_REPEAT]] if span else [key]


def is_layer(text: str) -> bool:
    return bool(_LAYER_NAMES.fullmatch(text.partition("(")[0].rpartition(".")[2].strip())) and "(" in text


def build_layer(path: str, layer: Layer) -> torch.nn.Module:
    if not is_layer(layer.text):
        raise ReadError(
            f"the submodule {path} is {excerpt(layer.text)}, and the dump does not hold its code. "
            f"If it is a standard layer, describe it, as in --shape '{path}=Linear(64, 128)'; "
            "otherwise dump the graph after torch.export or make_fx",
            line=layer.line,
        )
    statement = parse_python(brackets.strip_comment(layer.text)[0].strip(), layer.line)
    if not isinstance(statement, ast.Expr) or not isinstance(call := statement.value, ast.Call):
        raise ReadError(f"cannot read the layer {excerpt(layer.text)}", line=layer.line)
    name = layer.text.partition("(")[0].rpartition(".")[2].strip()
    args = [literal(argument, layer.line) for argument in call.args]
    kwargs = {str(keyword.arg): literal(keyword.value, layer.line) for keyword in call.keywords}
    kwargs.pop("device", None)
    if name == "ReLU6":
        kwargs = {"inplace": kwargs.get("inplace", False)}
    elif name.startswith("Upsampling"):
        kwargs.pop("mode", None)
    elif name.startswith("ZeroPad"):
        kwargs.pop("value", None)
    try:
        if any(isinstance(argument, torch.device) or argument in ("cpu", "cuda") for argument in args):
            raise ValueError("a device is not expected here")
        if name in ("RNN", "LSTM", "GRU") and [*args[2:], kwargs.get("num_layers", 1)][0] > _LARGEST_REPEAT:
            raise ValueError(f"it has more than {_LARGEST_REPEAT:,} layers, which is the limit")
        with torch.device("meta"):
            module: torch.nn.Module = getattr(torch.nn, name)(*args, **kwargs)
    except Exception as error:
        raise ReadError(f"cannot build {excerpt(layer.text)}: {error}", line=layer.line) from error
    return module


def assumed_options(described: Mapping[str, Layer], built: Mapping[str, torch.nn.Module]) -> Iterator[str]:
    """The defaults taken for what the reprs leave out, once for all the layers that share them."""
    sharing: dict[tuple[str, str], list[str]] = {}
    for path, module in built.items():
        text, line = described[path].text, described[path].line
        options = [option for kind, some in _UNPRINTED.items() if re.match(kind, text) for option in some]
        unsaid = [f"{option}={getattr(module, option)!r}" for option in options if f"{option}=" not in text]
        if unsaid and line is not None:
            sharing.setdefault((type(module).__name__, ", ".join(unsaid)), []).append(path)
    for (name, defaults), paths in sharing.items():
        yield (
            f"{abridged(paths)} {'has' if len(paths) == 1 else 'have'} {defaults}; "
            f"--shape '{paths[0]}={name}(...)' overrides it"
        )
