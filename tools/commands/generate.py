"""Write text with a generator that `fxkiln compile hf:NAME` made, or chat with it."""

import argparse
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..._base.errors import ContextError, UsageError
from ..._base.progress import announce
from .. import terminal

if TYPE_CHECKING:
    from ..._runtime.generation.generator import Generator

_OPTIONS = {
    "max_new_tokens": (int, "the most tokens to write; by default, until the model ends its text"),
    "temperature": (float, "sample at this temperature; 0 is greedy"),
    "top_k": (int, "sample from this many of the likeliest tokens; 0 is all"),
    "top_p": (float, "sample from the likeliest tokens that have this much probability"),
    "min_p": (float, "sample from tokens that are this likely, relative to the likeliest"),
    "repetition_penalty": (float, "above 1, makes tokens that have appeared less likely"),
    "seed": (int, "makes sampling repeatable"),
    "language": (str, "for a model of speech: a code such as en"),
    "task": (str, "for a model of speech: transcribe or translate"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("module", metavar="MODULE.vmfb")
    parser.add_argument(
        "prompt", metavar="PROMPT", nargs="?", help="- is standard input; without one, a chat in the terminal"
    )
    parser.add_argument("--features", metavar="FILE.npy", help="the input to an encoder of sound or images")
    parser.add_argument("--system", metavar="TEXT", help="the system message of a chat")
    parser.add_argument("--raw", action="store_true", help="continue the prompt, without the chat template")
    parser.add_argument("--device", help="cpu, cuda, vulkan or a name from `fxkiln devices`")
    parser.add_argument("--threads", type=int, metavar="N", help="CPU threads; by default, one for each core")
    group = parser.add_argument_group("generation", "The defaults are the model's own settings.")
    for name, (kind, text) in _OPTIONS.items():
        group.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar=kind.__name__.upper(), help=text)
    group.add_argument("--stop", action="append", metavar="TEXT", help="end with this; may be repeated")


def main(arguments: argparse.Namespace) -> int:
    from ..._runtime.generation.generator import load_generator

    given = {name: getattr(arguments, name) for name in _OPTIONS} | {"stop_strings": arguments.stop}
    options = {name: value for name, value in given.items() if value is not None}
    if arguments.features and arguments.prompt is not None:
        raise UsageError("give a prompt or --features, not both")
    generator = load_generator(arguments.module, device=arguments.device, threads=arguments.threads)
    announce("")  # The status line would be drawn over the text.
    if generator.tokenizer is None:
        raise UsageError(f"{arguments.module} has no tokenizer\n  try: fxkiln.load_generator, with token ids")
    history = None if arguments.raw or generator.chat_template is None else list[dict[str, str]]()
    if arguments.system is not None:
        if history is None:
            raise UsageError("--system needs a model with a chat template, and no --raw")
        history.append({"role": "system", "content": arguments.system})
    if arguments.features:
        from ..values import read_npy

        _show(generator.stream(next(read_npy(arguments.features)), **options), [])
    elif arguments.prompt is None:
        _chat(generator, history, options)
    else:
        text = sys.stdin.read().removesuffix("\n") if arguments.prompt == "-" else arguments.prompt
        _show(generator.stream(_prompt(history, text), **options), [])
    return 0


def _prompt(history: list[dict[str, str]] | None, text: str) -> Any:
    return text if history is None else [*history, {"role": "user", "content": text}]


def _show(pieces: Iterator[str], shown: list[str]) -> None:
    try:
        for piece in pieces:
            shown.append(piece)
            print(terminal.printable(piece), end="", flush=True)
    finally:
        print(flush=True)


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.rstrip("\r\n") for line in sys.stdin)
        return
    import readline  # noqa: F401 (Importing it gives `input` line editing.)

    terminal.note("Ctrl-C stops an answer, /clear starts anew, and Ctrl-D leaves")
    try:
        while True:
            yield input("> ")
    except EOFError:
        print()


def _chat(generator: "Generator", history: list[dict[str, str]] | None, options: dict[str, Any]) -> None:
    """Without a chat template, each line is continued on its own."""
    first = None if history is None else list(history)
    for line in filter(str.strip, _lines()):
        if line.strip() == "/clear":
            history = first
            continue
        prompt, answer = _prompt(history, line), list[str]()
        try:
            _show(generator.stream(prompt, **options), answer)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
        except ContextError:
            if not sys.stdin.isatty():
                raise
            terminal.note(f"the context of {generator.context} tokens is full; /clear starts anew")
        if history is not None and answer:
            history = [*prompt, {"role": "assistant", "content": "".join(answer)}]
