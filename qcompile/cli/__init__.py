"""The `qcompile` command. torch is imported only once a command runs, so help and usage errors are instant."""

import io
import os
import sys
import warnings
from collections.abc import Callable, Sequence

import typer

from qcompile.cli.bench import bench
from qcompile.cli.chat import chat
from qcompile.cli.evaluate import evaluate
from qcompile.cli.export import export
from qcompile.cli.flags import with_flag_groups
from qcompile.cli.generate import generate
from qcompile.cli.inspection import inspect
from qcompile.cli.quantize import quantize
from qcompile.cli.serve import serve
from qcompile.errors import QCompileError, QCompileWarning
from qcompile.system.progress import note

_COMMANDS: dict[str, Callable[..., None]] = {
    **{"quantize": quantize, "generate": generate, "chat": chat, "serve": serve},
    **{"eval": evaluate, "bench": bench, "inspect": inspect, "export": export},
}


def _app(arguments: Sequence[str]) -> typer.Typer:
    """Typer takes time for each flag, so it is given just the command that the arguments name, if they name one."""
    app = typer.Typer(
        callback=lambda: None,  # or it would take a lone command for the whole program
        help="A quantizing compiler for PyTorch. Results go to stdout, and progress to stderr.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in _COMMANDS.keys() & arguments[:1] or _COMMANDS:
        app.command(name)(with_flag_groups(_COMMANDS[name]))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command and exit: with 0, with 1 after an error in what it was given, or with 2 after one of usage."""
    _set_encodings()
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # transformers' bars too stay out of logs
    with warnings.catch_warnings():
        show_other = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *place: object) -> None:
            if issubclass(category, QCompileWarning):
                note(f"warning: {message}")
            else:
                show_other(message, category, *place)  # type: ignore[arg-type]

        warnings.showwarning = show  # type: ignore[assignment]
        try:
            _app(sys.argv[1:] if arguments is None else arguments)(arguments, prog_name="qcompile")
        except QCompileError as error:
            note(f"error: {error}")
            sys.exit(1)


def _set_encodings() -> None:
    """A model may write any character, and Windows gives pipes and files an encoding that has only a few."""
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        for stream in (sys.stdin, sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper) and not stream.encoding.lower().startswith("utf"):
                stream.reconfigure(encoding="utf-8-sig" if stream is sys.stdin else "utf-8", errors=stream.errors)
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.encoding.lower().startswith("utf"):
        sys.stdout.reconfigure(errors="replace")
