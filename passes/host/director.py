"""Functions that call others, and wait for the device where a size or a decision comes from data.

A module with a loop that may never end also has `__watch(word)`. Such loops fail the call once the first
word of that buffer view is not zero, which is how the runtime stops them from another thread.
"""

from collections.abc import Mapping, Sequence

from ..codegen.arithmetic import convert, operation
from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.control import Branch, Call, Loop, Measure, symbol_of
from ..loops.index import Index, Symbol, minimum
from ..loops.program import Program
from .commands import ON, Global, quoted
from .entry_point import EntryPoint
from .launches import Library
from .repetition import Repetition

NUMBER = Global("__number", "staging", 8)
WATCHING = """util.global private mutable @__watched : !hal.buffer
util.func public @__watch(%word: !hal.buffer_view) {
%buffer = hal.buffer_view.buffer<%word : !hal.buffer_view> : !hal.buffer
util.global.store %buffer, @__watched : !hal.buffer
util.return
}"""
_VIEW = "!hal.buffer_view"


class Director(EntryPoint):
    def write_steps(
        self, programs: Mapping[str, Program], repetitions: Mapping[str, Repetition | None]
    ) -> str:
        self._programs = programs
        self._views = {each: name for name, each in self._arguments.items() if isinstance(each, Buffer)}
        self._solve_symbols()
        for step in self._program.nodes:
            match step:
                case Measure():
                    for size, number in zip(step.sizes, step.arguments, strict=True):
                        self._define(symbol_of(size), self._number(number))
                case Branch():
                    self._branch(step)
                case Call():
                    self._views |= zip(step.results, self._call(step.function, step.arguments), strict=True)
                case Loop(count=Index()):
                    self._count_steps(step, repetitions.get(step.function))
                case Loop():
                    self._repeat(step, repetitions.get(step.function))
        return self._function(self._views)

    def _call(self, name: str, tensors: Sequence[Buffer], steps: Index | None = None) -> list[str]:
        callee, views = self._programs[name], (self._views[tensor] for tensor in tensors)
        operands = [
            (next(views), _VIEW)
            if isinstance(each, Buffer)
            else (convert(self, self.index(each), "i64").name, "i64")
            for each in (*callee.arguments, *([] if steps is None else [steps]))
        ]
        values, types = (", ".join(pair[side] for pair in operands) for side in (0, 1))
        count, results = len(callee.results), self.fresh()
        call = f"util.call @{quoted(name)}({values}) : ({types}) -> ({', '.join([_VIEW] * count)})"
        self.line(f"{results}:{count} = {call}" if count else call)
        return [f"{results}#{n}" for n in range(count)]

    def _number(self, buffer: Buffer) -> Value:
        if self.library.backend.device == "local":
            memory = self.named(f"hal.buffer_view.buffer<{self._views[buffer]} : {_VIEW}> : !hal.buffer")
            return self.op(f"hal.buffer.load<{memory} : !hal.buffer>[{self.constant(0)}] : i64", "i64")
        source, staging = self._import(self._views[buffer], buffer, ()), self.load_global(NUMBER)
        zero, length = self.constant(0), self.constant(NUMBER.size)
        done = self.named(
            f"stream.cmd.execute once {ON} with({source.name} as %source: {source.sized},"
            f" {staging.name} as %target: {staging.sized}) {{\n"
            f"stream.cmd.copy %source[{zero}], %target[{zero}], {length}"
            f" : {source.sized} -> {staging.sized}\n}} => !stream.timepoint"
        )
        (ready,) = self.wait(done, [staging])
        return self.op(f"stream.resource.load {ready.name}[{zero}] : {ready.sized} -> i64", "i64")

    def _is_set(self, buffer: Buffer) -> Value:
        return operation(self, "ne", self._number(buffer), self.constant(0, "i64"))

    def _define(self, symbol: Symbol, number: Value) -> None:
        self.require_in_range(symbol, number, "a size that depends on tensor values")
        self.known[symbol] = convert(self, number, "index")

    def _branch(self, step: Branch) -> None:
        assert step.test is not None
        test, count, results = self._is_set(step.test), len(step.results), self.fresh()
        types = ", ".join([_VIEW] * count)
        self.line(f"{results}:{count} = scf.if {test} -> ({types}) {{" if count else f"scf.if {test} {{")
        for name, end in zip(step.callees, ("} else {", "}"), strict=True):
            with self.scope():
                views = self._call(name, step.arguments)
            self.line(f"scf.yield {', '.join(views)} : {types}\n{end}" if count else end)
        for position, result in enumerate(step.results):
            view = self._views[result] = f"{results}#{position}"
            for axis, size in enumerate(result.shape):
                if size in step.sizes:
                    dimension = f"hal.buffer_view.dim<{view} : {_VIEW}>[{axis}] : index"
                    self.known[symbol_of(size)] = self.op(dimension, "index")

    def _count_steps(self, step: Loop, repetition: Repetition | None) -> None:
        assert step.count is not None and step.step is not None
        first, stride = self.fresh(), repetition.most_steps if repetition else 1
        bounds = f"{self.constant(0)} to {self.index(step.count)} step {self.constant(stride)}"
        self.line(f"scf.for {first} = {bounds} {{")
        with self.scope():
            self.known[symbol_of(step.step)] = Value(first, "index")
            steps = minimum(step.count - step.step, stride) if repetition else None
            self._call(step.function, step.arguments, steps)
        self.line("}")

    def _repeat(self, step: Loop, repetition: Repetition | None) -> None:
        self.line("scf.while : () -> () {")
        with self.scope():
            self.line(f"scf.condition({self._is_set(step.arguments[0])})\n}} do {{")
        with self.scope():
            self._fail_if_stopped()
            self._call(
                step.function, step.arguments, Index({(): repetition.most_steps}) if repetition else None
            )
        self.line("scf.yield\n}")

    def _fail_if_stopped(self) -> None:
        word = self.named("util.global.load @__watched : !hal.buffer")
        is_watched = f"util.cmp.ne {word}, {self.named('util.null : !hal.buffer')} : !hal.buffer"
        with self.when(self.op(is_watched, "bool")):
            value = self.op(f"hal.buffer.load<{word} : !hal.buffer>[{self.constant(0)}] : i32", "i32")
            self.fail_if(operation(self, "ne", value, self.constant(0, "i32")), "the call was stopped")


def write_director(
    library: Library,
    program: Program,
    programs: Sequence[Program],
    repetitions: Mapping[str, Repetition | None],
) -> str:
    return Director(library, program, ()).write_steps({each.name: each for each in programs}, repetitions)
