"""qcompile's errors, its one warning, and checks of names. Users see `QCompileError` and `QCompileWarning`."""

import difflib
import inspect
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from typing import TypeVar

_Choice = TypeVar("_Choice", bound=Enum)

_WRAPPERS = ("qcompile", "torch", "contextlib", "functools")


class QCompileError(Exception):
    """Something that the caller can put right. The message names the cause and the remedy."""


class NotCapturedError(QCompileError):
    """A call that the original model may accept, but that its captured graph does not cover."""


class KernelBuildError(Exception):
    """Generated code cannot be built or run on this machine. The message says why, and how to get it working."""


class QCompileWarning(UserWarning):
    """The result is right, but slower or less accurate than it could be."""


def warn(message: str) -> None:
    """Give a `QCompileWarning` at the caller's own line: the nearest one outside qcompile and its wrappers."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _WRAPPERS:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, QCompileWarning, stacklevel=level)


@contextmanager
def located_at(place: str, kind: type[Exception] = QCompileError) -> Iterator[None]:
    """Start the message of any error of this `kind` that the block raises with `place`."""
    try:
        yield
    except kind as error:
        raise kind(f"{place}: {error}") from error


def first_line(error: BaseException) -> str:
    """The first line of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]


def with_hub_hint(error: BaseException) -> str:
    """A loading error on one line, with the hub's advice on access, which comes in later lines or in the cause."""
    text, cause = f"{_one_line(error):.600}", error
    while not hasattr(cause, "server_message") and cause.__cause__:  # as the hub client's HTTP errors have
        cause = cause.__cause__
    if hasattr(cause, "server_message") and (hint := f"{_one_line(cause):.1000}") not in text:
        return hint if cause is error else f"{first_line(error):.300} {hint}"
    return text


def _one_line(error: BaseException) -> str:
    return " ".join(str(error).split())


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence with the names nearest to a misspelt one, to end an error message with."""
    nearest = difflib.get_close_matches(word, list(known), n=3, cutoff=0.0)
    return f"The nearest names are {', '.join(map(repr, nearest))}." if nearest else ""


def choice(argument: str, kind: type[_Choice], value: object) -> _Choice:
    names = [member.value for member in kind]
    if not isinstance(value, str) or value not in names:
        listed = ", ".join(map(repr, names))
        raise QCompileError(f"{argument}={value!r} is not known: the choices are {listed}.")
    return kind(value)


def refuse_unknown(function: str, unknown: Mapping[str, object], known: Iterable[str]) -> None:
    for name in unknown:
        raise QCompileError(f"{function} has no argument {name!r}. {suggest(name, known)}")
