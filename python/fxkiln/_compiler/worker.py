"""The process in which the passes and IREE run. It never imports torch or the user's script.

Requests and replies are pickles on standard input and output. The worker ends when its input closes.
"""

import contextlib
import io
import os
import pickle
import queue
import resource
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .._base.errors import Error
from .._base.machine import peak_resident_bytes
from .._base.report import Report
from .._base.toolchain import iree_compile_path

if TYPE_CHECKING:
    from iree.compiler.ir import Module

    from .._base.trials import Subject
    from ..pipelines import Options, Target
    from ..pipelines.compilation import Compilation
    from .listings import Listing

Tell = Callable[[str], None]

_children: list[subprocess.Popen[bytes]] = []


def _parse(data: bytes) -> "Module":
    from iree.compiler import ir

    return ir.Module.parse(data)


def _fresh_context(job: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        from iree.compiler import ir

        with ir.Context(), ir.Location.unknown():
            return job(*arguments)

    return run


def _stages(
    tell: Tell, data: bytes, target: "Target", options: "Options", verifies: bool, until: str | None = None
) -> Iterator["Compilation"]:
    """The one compilation: before the first pass, and after each."""
    from ..pipelines.compilation import Compilation

    tell("parse")
    compilation = Compilation(_parse(data), target, options, verifies=verifies)
    yield compilation
    for step in compilation.remaining(until):
        tell(step.name)
        compilation.run(step)
        yield compilation


@_fresh_context
def lower(tell: Tell, *request: Any) -> tuple[bytes, Report, list[str]]:
    """The module after the last pass, the report, and the weights read only at load."""
    *_, compilation = _stages(tell, *request)
    module: Any = compilation.code
    lowered = io.BytesIO()
    module.operation.write_bytecode(lowered)
    streamed = module.operation.attributes["fxkiln.streamed"]
    return lowered.getvalue(), compilation.report, [name.value for name in streamed]


@_fresh_context
def text_after(tell: Tell, *arguments: Any) -> tuple[str, list[str]]:
    """The arguments end with the stage to stop at, and whether to show origins. Also gives the notes."""
    from ..pipelines import saved

    *request, origins = arguments
    *_, compilation = _stages(tell, *request)
    return saved.write(compilation, origins), compilation.report.notes


@_fresh_context
def listings(tell: Tell, *request: Any) -> tuple[list["Listing"], Report]:
    """The module as it was imported and after each pass, and the report."""
    from .listings import listing

    found = []
    for compilation in _stages(tell, *request):
        found.append(listing(compilation.after or "import", compilation.code))
    return found, compilation.report


@_fresh_context
def subjects(tell: Tell, *request: Any) -> list["Subject"]:
    from ..pipelines import trials

    *_, compilation = _stages(tell, *request, "choose-plans")  # type: ignore[call-arg]
    assert isinstance(compilation.code, list)
    return trials.subjects(compilation.code, compilation.target, compilation.options)


@_fresh_context
def trial_module(tell: Tell, *request: Any) -> bytes:
    from ..pipelines import trials

    lowered = io.BytesIO()
    trials.trial_module(*request).operation.write_bytecode(lowered)
    return lowered.getvalue()


def neighbours(tell: Tell, *request: Any) -> list[str]:
    from ..pipelines import trials

    return trials.neighbours(*request)


def optional_passes(tell: Tell, target: "Target") -> list[str]:
    from ..pipelines import stages

    return stages.optional_passes(target.kind)


@_fresh_context
def text(tell: Tell, data: bytes, locations: bool) -> str:
    return str(_parse(data).operation.get_asm(enable_debug_info=locations))


@_fresh_context
def upgrade_memory_model(tell: Tell, data: bytes) -> bytes:
    from ..pipelines import vulkan_memory_model

    vulkan_memory_model.upgrade(module := _parse(data))
    module.operation.write_bytecode(upgraded := io.BytesIO())
    return upgraded.getvalue()


def iree_compile(tell: Tell, data: bytes, flags: list[str]) -> tuple[int, bytes, str]:
    """The exit status, output and diagnostics of iree-compile."""
    pipe = subprocess.PIPE
    with subprocess.Popen([iree_compile_path(), "-", *flags], stdin=pipe, stdout=pipe, stderr=pipe) as child:
        _children.append(child)
        output, diagnostics = child.communicate(data)
        _children.remove(child)
    return child.returncode, output, diagnostics.decode(errors="replace")


def _receive(requests: "queue.Queue[Any]") -> None:
    """Runs beside the work, so that the parent's death ends the work at once."""
    try:
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
    except Exception:
        traceback.print_exc()
    finally:
        for child in list(_children):
            child.kill()
            with contextlib.suppress(ChildProcessError):
                os.waitpid(child.pid, 0)
        os._exit(0)


def _peak_bytes() -> int:
    return max(peak_resident_bytes(), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss << 10)


def serve(job_named: Callable[[str], Callable[..., Any]]) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)

    def send(*message: Any) -> None:
        replies.write(pickle.dumps(message))
        replies.flush()

    requests: queue.Queue[Any] = queue.Queue()
    threading.Thread(target=_receive, args=(requests,), daemon=True).start()
    while True:
        job, directory, arguments = requests.get()
        try:
            with contextlib.suppress(OSError):
                os.chdir(directory)
            reply = "done", job_named(job)(lambda step: send("step", step, 0), *arguments)
        except Error as error:
            reply = "refused", error
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f'File "{frame.filename}", line {frame.lineno} in {frame.name}'
            reply = "failed", f"{type(error).__name__}: {error}\n  raised at: {place}"
        send(*reply, _peak_bytes())


if __name__ == "__main__":
    serve(globals().__getitem__)
