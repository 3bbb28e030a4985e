"""Assembles the kernels, the initializer and the entry points into one stream-level module."""

from collections.abc import Sequence
from dataclasses import replace

from ..._base.report import Report
from ..codegen.arithmetic import convert
from ..codegen.backend import THREADS, Backend
from ..codegen.limits import require_callable
from ..codegen.writer import Value
from ..loops.buffer import Buffer
from ..loops.control import Loop, is_director, steps_of
from ..loops.index import ONE
from ..loops.nodes import Check, Map
from ..loops.program import Program
from .chains import chained
from .commands import DEVICE, STAGING, CommandWriter, Global, Resource, quoted
from .constants import constant_functions
from .director import NUMBER, WATCHING, write_director
from .entry_point import WORKSPACE, EntryPoint, growing_globals
from .handovers import handed_bytes, plan_handovers
from .launches import Launch, Library
from .loading import Loader
from .recording import OWN_STATUS, RecordedEntryPoint, recording_functions
from .relay import relay_function
from .repetition import Repetition, in_one_kernel, on_the_host
from .workspace import plan_workspace

_TICK_BYTES = 8


def write_module(programs: Sequence[Program], backend: Backend, profile: bool, report: Report) -> str:
    library = Library(backend)
    ticks: list[Buffer] | None = [] if profile else None
    at_load, per_call, housed = [], [], []
    functions, steps = programs, list(steps_of(programs))
    programs = [program for program in functions if not is_director(program)]
    library.callees = {name for step in steps for name in step.callees}
    library.handovers = plan_handovers(functions) if backend.device == "local" else {}
    loops = {step.function: step for step in steps if isinstance(step, Loop)}
    repetitions: dict[str, Repetition | None] = {}
    for program in programs:
        require_callable(program)
        early = [library.launch(node, isinstance(node, Check)) for node in program.nodes if node.at_load]
        loop = loops.get(program.name)
        if loop and (fused := in_one_kernel(library, program, loop)):
            late, repetitions[program.name] = [fused[0]], fused[1]
        else:
            late, repetitions[program.name] = (
                _launch_per_call(library, program, ticks),
                on_the_host(loop) if loop else None,
            )
        report.dispatches += [each.describe(program.name) for each in early + late[: -1 if profile else None]]
        at_load += early
        per_call.append(late)
        housed.append(_without_arguments(late, program))
    state = [buffer for program in programs for buffer in program.updates if buffer.role == "state"]
    loader = Loader(at_load, [launch for launches in housed for launch in launches], state)

    plans = [plan_workspace(launches, library.status) for launches in housed]
    largest = max((plan.example_size for plan in plans), default=0)
    report.workspace_bytes = largest + handed_bytes(library.handovers)
    is_fixed = all(len(plan.slots) == 1 for plan in plans)
    workspace = Global(WORKSPACE, "transient", largest) if is_fixed else None
    timeline = Global("__ticks", "variable", _TICK_BYTES * len(ticks)) if ticks else None
    is_shared = any(library.claims in launch.kernel.buffers for launches in per_call for launch in launches)
    claims = Global("__claims", "variable", library.claims.nbytes.example, zeroed=True) if is_shared else None
    own = [stored for stored in (STAGING if library.codes else None, workspace, timeline, claims) if stored]
    recording = [*recording_functions(library), relay_function(library)] if library.is_recorded else []
    own += [OWN_STATUS] if recording else []
    own += [NUMBER] if steps and backend.device != "local" else []
    counters = {tick: (timeline, _TICK_BYTES * n) for n, tick in enumerate(ticks or ()) if timeline}
    counters |= {library.claims: (claims, 0)} if claims else {}

    making = constant_functions(library, loader)
    lines = [
        f"util.global private {DEVICE} = {backend.device_attribute} : !hal.device",
        *(f"util.global private @{name} : index" for name in library.fixed_counts.values()),
        *(stored.declaration for stored in own),
        *loader.declarations,
        library.text,
        _initializer(library, loader, own),
        *making,
        *recording,
    ]
    if workspace is None:
        lines += growing_globals(WORKSPACE, "transient")
    for home in dict.fromkeys(library.handovers.values()):
        lines += growing_globals(home, "external")
    entry_point = RecordedEntryPoint if library.is_recorded else EntryPoint
    for program, launches, plan in zip(programs, per_call, plans, strict=True):
        writer = entry_point(library, program, launches, repetitions[program.name])
        lines.append(writer.write(loader, plan, workspace, counters))
    lines += [
        write_director(library, each, functions, repetitions) for each in functions if is_director(each)
    ]
    lines += [WATCHING] if any(loop.count is None for loop in loops.values()) else []
    if loader.state:
        w = CommandWriter(library)
        lines.append(
            _accessor(w, "__state", [(loader.place(w, b).resource, b.nbytes.example) for b in loader.state])
        )
    if timeline:
        w = CommandWriter(library)
        lines.append(_accessor(w, "__timeline", [(w.load_global(timeline), timeline.size)]))
    attributes = (
        f"stream.affinity.default = #hal.device.affinity<{DEVICE}>, "
        f"fxkiln.streamed = [{', '.join(map(quoted, loader.streamed))}]"
    )
    return "\n".join([f"module attributes {{{attributes}}} {{", *lines, "}"])


def _without_arguments(launches: Sequence[Launch], program: Program) -> list[Launch]:
    """The caller supplies an argument's memory whatever its role, which in a tuning trial may be any."""
    given = {each for each in program.arguments if isinstance(each, Buffer) and each.role != "input"}
    if not given:
        return list(launches)
    kept = (tuple(b for b in launch.kernel.buffers if b not in given) for launch in launches)
    return [replace(n, kernel=replace(n.kernel, buffers=own)) for n, own in zip(launches, kept, strict=True)]


def _launch_per_call(library: Library, program: Program, ticks: list[Buffer] | None) -> list[Launch]:
    """With `ticks`, each kernel records when it starts, and an empty one at the end when the last stopped."""
    nodes = [node for node in program.nodes if not node.at_load]
    guarded = any(isinstance(node, Check) for node in nodes)
    if ticks is None:
        return chained(library, nodes, guarded)
    own = [Buffer((ONE,), "i64", "status") for _ in range(len(nodes) + 1)]
    ticks += own
    end = Map((), [])
    end.plan = next(library.backend.candidates(end))
    return [library.launch(node, guarded, tick) for node, tick in zip([*nodes, end], own, strict=True)]


def _initializer(library: Library, loader: Loader, own: Sequence[Global]) -> str:
    """Two of them, since the second reads the globals that the first sets."""
    first, second = CommandWriter(library), CommandWriter(library)
    device = first.named(f"util.global.load {DEVICE} : !hal.device")
    query = (
        f'hal.device.query<{device} : !hal.device> key("hal.dispatch" :: "concurrency") : i1, i32 = 1 : i32'
    )
    first.line(f"%known, %concurrency = {query}")
    first.known[THREADS] = convert(first, Value("%concurrency", "i32"), "index")
    for count, name in library.fixed_counts.items():
        first.line(f"util.global.store {first.index(count)}, @{name} : index")
    for stored in own:
        resource = first.allocate(stored.lifetime, stored.size)
        first.store_global(stored.name, first.zeroed(resource) if stored.zeroed else resource)
    loader.write(second)
    return "\n".join(f"util.initializer {{\n{w.text}\nutil.return\n}}" for w in (first, second))


def _accessor(w: CommandWriter, name: str, resources: Sequence[tuple[Resource, int]]) -> str:
    """A function that returns flat byte views of the module's own memory."""
    views = [w.export(resource, [size], "u8") for resource, size in resources]
    types = ", ".join(["!hal.buffer_view"] * len(views))
    return (
        f"util.func public @{name}() -> ({types}) {{\n{w.text}\nutil.return {', '.join(views)} : {types}\n}}"
    )
