"""`qcompile chat`."""

import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qcompile.cli.flags import ModelOrArtifact, RecipeFlags, RunFlags
from qcompile.cli.generate import Adapter, SamplingFlags, System
from qcompile.cli.speculation import SpeculationFlags
from qcompile.errors import QCompileError
from qcompile.loading import start_early
from qcompile.system.collector import gc_paused
from qcompile.system.progress import note

if TYPE_CHECKING:
    from qcompile.cli.conversation import Conversation
    from qcompile.serve.replies import Delta

_NEW_TOKENS = 2048
_END_KEY = "Ctrl-Z" if sys.platform == "win32" else "Ctrl-D"
_HELP = (
    f"/reset starts again, /image FILE adds a picture to the next message, and /exit or {_END_KEY} leaves.\n"
    "Ctrl-C stops an answer. A line that ends with \\ goes on in the next."
)
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey


def chat(
    model: ModelOrArtifact,
    *,
    max_new_tokens: Annotated[
        int, typer.Option("--max-new-tokens", "-n", min=1, help="Of each answer, if the context has room.")
    ] = _NEW_TOKENS,
    system: System = None,
    adapter: Adapter = None,
    sampling: SamplingFlags,
    speculation: SpeculationFlags,
    recipe: RecipeFlags,
    run: RunFlags,
) -> None:
    """Talk with a model. Each line of stdin is a message."""
    options = sampling.arguments()
    start_early(model, run.device, run.kernels)
    with gc_paused(freeze=True):
        import torch

        from qcompile.cli.conversation import Conversation
        from qcompile.cli.subject import open_subject
        from qcompile.runtime.options import GenerationOptions
        from qcompile.serve.prompts import Prompter

        GenerationOptions(**options)  # checks them
        subject = open_subject(model, recipe, run)
        prompter = Prompter(subject.tokenizer(quick=True), subject.find_processor())
    if not prompter.has_template:
        raise QCompileError(f"{model} has no chat template. Use a chat model, or continue a text with `generate`.")
    opening = [] if system is None else [{"role": "system", "content": system}]
    prompter.chat([*opening, {"role": "user", "content": "Hello"}])  # a template may refuse a system message

    options |= (drafting := speculation.arguments(run))
    compiled = subject.build()
    if "assistant_model" in drafting:
        compiled.speculation_options(**drafting)  # refuses one that does not fit, before the first message
    if adapter is not None:
        compiled.load_adapter(adapter)
    if run.seed is not None:
        torch.manual_seed(run.seed)
    _talk(Conversation(compiled, prompter, opening, options, subject.limits.context, max_new_tokens))


def _talk(conversation: "Conversation") -> None:
    """Take turns until the input ends. On a terminal an error costs one message, and in a pipe it ends the command."""
    from qcompile.calibration.pictures import read_picture

    if is_terminal := sys.stdin.isatty():
        with suppress(ImportError):  # Windows has none, and its console edits lines itself
            import readline  # noqa: F401  (which gives `input` its editing and its history)
        note(_HELP)
    pictures: list[Any] = []
    while True:
        try:
            match (line := _message(is_terminal)).split(maxsplit=1):
                case ["/exit"]:
                    return
                case ["/help"]:
                    note(_HELP)
                case ["/reset"]:
                    conversation.reset()
                    pictures = []
                case ["/image", *_] if not conversation.prompter.takes_pictures:
                    raise QCompileError("This model takes no pictures.")
                case ["/image"]:
                    raise QCompileError("/image needs the picture's file after it.")
                case ["/image", file]:
                    pictures.append(read_picture(file.strip().strip("'\""), Path()))
                case [_, *_]:
                    shown, pictures = pictures, []
                    _answer(conversation, line, shown)
        except (EOFError, KeyboardInterrupt, QCompileError) as error:
            if is_terminal:
                note(f"error: {error}" if isinstance(error, QCompileError) else "")
            if isinstance(error, EOFError):
                return
            if not is_terminal:
                raise


def _message(is_terminal: bool) -> str:
    lines: list[str] = []
    while not lines or lines[-1].endswith("\\"):
        try:
            line = input(("... " if lines else "> ") if is_terminal and sys.stdout.isatty() else "")
        except UnicodeDecodeError as error:
            raise QCompileError(f"The input is not text in {error.encoding}.") from error
        except EOFError:
            if not lines:
                raise
            break
        lines.append(line.removesuffix("\r"))
    return "\n".join(line.removesuffix("\\") for line in lines)


def _answer(conversation: "Conversation", text: str, pictures: list[Any]) -> None:
    is_reasoning = False

    def write(delta: "Delta") -> None:
        nonlocal is_reasoning
        if delta.reasoning:
            is_reasoning = True
            typer.secho(_CONTROLS.sub("", delta.reasoning), nl=False, err=True, dim=True)
        if delta.content and is_reasoning:
            is_reasoning = False
            note("\n")
        print(_CONTROLS.sub("", delta.content) if sys.stdout.isatty() else delta.content, end="", flush=True)

    try:
        with _first_interrupt() as is_interrupted:
            remark = conversation.answer(text, pictures, write, is_interrupted)
    except KeyboardInterrupt:
        remark = "Stopped. The message is forgotten."
    print(flush=True)
    if remark:
        note(remark)


@contextmanager
def _first_interrupt() -> Iterator[Callable[[], bool]]:
    """Record one Ctrl-C, so that the answer can stop between two tokens and keep its cache. A second one raises."""
    pressed = threading.Event()

    def record(*_: object) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    previous = signal.signal(signal.SIGINT, record)
    try:
        yield pressed.is_set
    finally:
        signal.signal(signal.SIGINT, previous)
