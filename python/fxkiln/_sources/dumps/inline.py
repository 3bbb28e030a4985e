"""Replaces each wrapper of a nested graph by the graph's statements. Branches and loops keep their graphs."""

from dataclasses import replace
from typing import Any

from ..._base.errors import ReadError
from .program import OpName, Ref, SourceProgram, Statement, check_size, map_refs
from .targets import canonical

# Where each wrapper has its graph, and where the graph's operands start.
_WRAPPERS = {
    "wrap": (0, 1),
    "wrap_with_set_grad_enabled": (1, 2),
    "wrap_with_autocast": (4, 5),
    "tag_activation_checkpoint": (0, 1),
    "wrap_activation_checkpoint": (0, 1),
    "invoke_subgraph": (0, 2),
    "invoke_quant": (0, 1),
    "hints_wrapper": (0, 1),
    "strict_mode": (0, 1),
}
# For each operator that keeps its graphs: where those are, and where its lists of operands are.
CONTROL_FLOW = {
    "cond": ((1, 2), (3,)),
    "while_loop": ((0, 1), (2, 3)),
    "while_loop_stack_output": ((0, 1), (2, 3)),
    "scan": ((0,), (1, 2, 3)),
    "associative_scan": ((0,), (1, 2)),
    "map_impl": ((0,), (1, 2)),
}
# How the names start of bookkeeping that tracers record and that computes nothing.
_INERT = (
    "torch._C._set_grad_enabled",
    "torch._C._log_api_usage_once",
    "torch._C._autograd._saved_tensors_hooks_",
    "torch.autograd.function.FunctionCtx",
    "torch.ops.profiler._record_function_",
    "profiler._record_function_",
    "torch._C._functorch.lazy_load_decompositions",
    "torch.ops.pippy._pipe_split",
)


def higher_order_name(target: str) -> str | None:
    spelling = canonical(target)
    if spelling == "torch.ops.cond":
        return "cond"
    if spelling.startswith(("torch.ops.higher_order.", "torch._higher_order_ops.")):
        return spelling.rpartition(".")[2]
    return spelling.rpartition("ops_")[2].removeprefix("wrap_") if "higher_order_ops_" in spelling else None


def inline(program: SourceProgram) -> SourceProgram:
    flat = replace(program, parameters=[], statements=[], children={}, size=0, _names={}, _parameters={})
    flat.spelled_out = _spelled_out(program)
    arguments = [flat.add_parameter(p.name, p.line, p.type) for p in program.parameters]
    flat.result = _Expansion(flat, program, "").run(arguments, program.line)
    return flat


def _spelled_out(program: SourceProgram) -> int:
    return program.size + sum(map(_spelled_out, program.children.values()))


class _Expansion:
    """One call of `source`, whose attributes live under `path`, appended to `flat`."""

    def __init__(self, flat: SourceProgram, source: SourceProgram, path: str) -> None:
        self._flat, self._source, self._path = flat, source, path
        self._values: dict[str, Any] = {}
        self._attributes: dict[Ref, Statement] = {}

    def run(self, arguments: list[Any], line: int) -> Any:
        parameters = self._source.parameters
        if len(arguments) != len(parameters):
            raise ReadError(
                f"the nested graph of line {self._source.line} takes {len(parameters)} arguments, "
                f"but is given {len(arguments)}",
                line=line,
            )
        self._values = {parameter.name: value for parameter, value in zip(parameters, arguments, strict=True)}
        for statement in self._source.statements:
            if statement.kind == "get_attr":
                self._attributes[Ref(statement.name)] = statement
            if statement.kind != "get_attr" or self._child(statement.target) is None:
                self._values[statement.name] = self._statement(statement)
        return self._resolve(self._source.result, self._source.result_line)

    def _child(self, path: str) -> SourceProgram | None:
        program: SourceProgram | None = self._source
        for part in path.split("."):
            program = program and program.children.get(part)
        return program

    def _resolve(self, value: Any, line: int) -> Any:
        def lookup(ref: Ref) -> Any:
            return self._values.get(ref.name, OpName(ref.name))

        return check_size(map_refs(value, lookup), line)

    def _copy(self, statement: Statement, target: str, args: Any, kwargs: dict[str, Any]) -> Ref:
        name, kind = statement.name, statement.kind
        return self._flat.add(
            name,
            kind,
            target,
            tuple(args),
            kwargs,
            line=statement.line,
            type=statement.type,
            model=statement.model,
        )

    def _statement(self, statement: Statement) -> Any:
        args, kwargs = self._resolve((statement.args, statement.kwargs), statement.line)
        if statement.kind in ("get_attr", "call_module"):
            if (child := self._child(statement.target)) is not None:
                by_name = [kwargs[p.name] for p in child.parameters[len(args) :] if p.name in kwargs]
                return self._call(child, statement.target, [*args, *by_name], statement.line)
            return self._copy(statement, self._path + statement.target, args, kwargs)
        if statement.kind == "call_method":
            return self._copy(statement, statement.target, args, kwargs)
        target, wrapper = canonical(statement.target), higher_order_name(statement.target)
        if target.startswith(_INERT):
            return None
        match target, args:
            case "operator.getitem", (list() | tuple() as items, int() as index) if (
                -len(items) <= index < len(items)
            ):
                return items[index]
        if wrapper in _WRAPPERS:
            return self._wrapper(statement, wrapper, args)
        if wrapper == "autograd_function_apply" and len(args) >= 2:
            return self._autograd_function(statement, args)
        if wrapper in CONTROL_FLOW:
            return self._control_flow(statement, wrapper, args)
        if wrapper == "flex_attention":
            return self._flex_attention(statement, args)
        if wrapper and args and isinstance(statement.args[0], OpName):
            # auto_functionalized and the like: the wrapped operation is the one to report.
            return self._copy(statement, f"{statement.args[0].target} (in {wrapper})", args[1:], kwargs)
        return self._copy(statement, target, args, kwargs)

    def _control_flow(self, statement: Statement, name: str, args: tuple[Any, ...]) -> Ref:
        graphs, lists = CONTROL_FLOW[name]
        if len(args) != lists[-1] + 1 or not all(isinstance(args[n], list | tuple) for n in lists):
            raise ReadError(f"these are not the arguments of {name}", line=statement.line)
        args = tuple(self._branch(statement, n) if n in graphs else each for n, each in enumerate(args))
        return self._copy(statement, f"torch.ops.higher_order.{name}", args, {})

    def _flex_attention(self, statement: Statement, args: tuple[Any, ...]) -> Ref:
        if len(args) != 9 or not all(isinstance(statement.args[n], list | tuple) for n in (4, 7, 8)):
            raise ReadError("these are not the arguments of flex_attention", line=statement.line)
        score_mod = self._branch(statement, 3)
        mask_mod = self._branch(replace(statement, args=tuple(statement.args[4][-1:])), 0)
        # They were traced on 32-bit indices, and eager gives them 64.
        for child in list(self._flat.children.values())[-2:]:
            for inner in child.statements:
                inner.type = None
        args = (*args[:3], score_mod, (mask_mod,), args[5], None, *args[7:])
        return self._copy(statement, "torch.ops.higher_order.flex_attention", args, {})

    def _graph(self, statement: Statement, position: int) -> tuple[SourceProgram, str]:
        argument = statement.args[position] if position < len(statement.args) else None
        read = self._attributes.get(argument) if isinstance(argument, Ref) else None
        child = self._child(read.target) if read else None
        if read is None or child is None:
            raise ReadError(
                f"the dump does not hold the body of {read.target if read else 'the nested graph'}: "
                "print the graph with print_readable(), which includes nested graphs",
                line=statement.line,
            )
        return child, read.target

    def _call(self, child: SourceProgram, name: str, arguments: list[Any], line: int) -> Any:
        self._flat.notes += [note for note in child.notes if note not in self._flat.notes]
        # Counts towards the node limit, which graphs that only call each other would never reach.
        self._flat.reserve(line)
        return _Expansion(self._flat, child, f"{self._path}{name}.").run(arguments, line)

    def _wrapper(self, statement: Statement, wrapper: str, args: tuple[Any, ...]) -> Any:
        position, first = _WRAPPERS[wrapper]
        child, name = self._graph(statement, position)
        operands = list(args[first:])
        if operands and isinstance(operands[0], list | tuple):
            operands = list(operands[0])
        if wrapper != "wrap_with_autocast":
            return self._call(child, name, operands, statement.line)
        marker = replace(statement, name="autocast", type=None)
        mode = self._copy(marker, "torch.amp.autocast_mode._enter_autocast", args[:4], {})
        result = self._call(child, name, operands, statement.line)
        self._copy(marker, "torch.amp.autocast_mode._exit_autocast", (mode,), {})
        return result

    def _autograd_function(self, statement: Statement, args: tuple[Any, ...]) -> Any:
        """The forward graph returns its result, then what it saves; older ones take a context first."""
        child, name = self._graph(statement, 0)
        context = [None] * (len(child.parameters) == len(args) - 1)
        result = self._call(child, name, [*context, *args[2:]], statement.line)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ReadError(
                "this autograd function does not return a result and saved values", line=statement.line
            )
        return result[0]

    def _branch(self, statement: Statement, position: int) -> Ref:
        child, _ = self._graph(statement, position)
        name = f"branch_{len(self._flat.children)}"
        branch = self._flat.children[name] = inline(child)
        self._flat.reserve(statement.line, branch.size)
        if isinstance(branch.result, list):
            branch.result = tuple(branch.result)
        return self._flat.add(name, "get_attr", name, line=statement.line)
