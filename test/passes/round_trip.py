"""Takes a module through a pipeline, and checks the text that is saved after each pass."""

from iree.compiler import ir

from fxkiln.passes.loops.text.printer import print_program
from fxkiln.pipelines import Options, parse_target, saved
from fxkiln.pipelines.compilation import Compilation


def resumed(text):
    code, header = saved.read(text.encode(), "saved.loops")
    target = parse_target(header.target or "cpu")
    return Compilation(code, target, header.options, header.after, verifies=True)


def check_every_stage(imported, target, options=None, origins=False, first="lower-to-loops"):
    """Each text prints back as itself, and the next pass makes of it what it makes of the original.

    So the remaining passes give the same module from any of them. Returns the texts, by stage.
    """
    with ir.Context(), ir.Location.unknown():
        direct = Compilation(
            ir.Module.parse(imported), parse_target(target), options or Options(), verifies=True
        )
        texts, parsed = {}, None
        for step in direct.remaining():
            is_last = direct.remaining() == [step]
            programs, before = direct.code, is_last and [print_program(each) for each in direct.code]
            direct.run(step)
            if is_last:
                assert [print_program(each) for each in programs] == before, "emission changed the program"
            if parsed is None and direct.after != first:
                continue
            text = texts[direct.after] = saved.write(direct, origins)
            if parsed is not None:
                assert parsed.remaining()[0] is step
                parsed.run(step)
                assert saved.write(parsed, origins) == text, f"{direct.after} differs on a parsed program"
            parsed = resumed(text)
            assert saved.write(parsed, origins) == text, f"the text after {direct.after} changes"
        return texts
