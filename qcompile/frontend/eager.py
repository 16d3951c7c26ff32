"""Run a model's code as it is written, whatever `torch.compile` it holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_IS_EAGER = ContextVar("is_eager", default=False)


class _Stance:
    """Dynamo has one stance for the whole process. This one is "force_eager" only in the threads that ask for it."""

    def __init__(self, usual: Any) -> None:
        self._usual = usual

    def __getattr__(self, name: str) -> Any:
        return "force_eager" if name == "stance" and _IS_EAGER.get() else getattr(self._usual, name)


@contextmanager
def without_dynamo() -> Iterator[None]:
    """With `set_stance` in its place, a model that another thread runs through the backend would run in float."""
    from torch._dynamo import eval_frame

    dynamo: Any = eval_frame
    if not isinstance(stance := dynamo._stance, _Stance):
        dynamo._stance = _Stance(stance)
    token = _IS_EAGER.set(True)
    try:
        yield
    finally:
        _IS_EAGER.reset(token)
