"""Replace global functions of a model's source files, for one thread and for the length of a block."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import torch
from torch import nn

Function = Callable[..., Any]

_LOCK = threading.Lock()  # over the files' globals, and each switch's `users`
_ACTIVE: ContextVar[Mapping["_Switch", Function]] = ContextVar("replacements", default=MappingProxyType({}))


@dataclass(eq=False)
class _Switch:
    """Takes a function's place while any thread has a replacement for it. The other threads still get the function."""

    function: Function
    users: int = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        chosen = self.function if torch.compiler.is_dynamo_compiling() else _ACTIVE.get().get(self, self.function)
        return chosen(*args, **kwargs)


@contextmanager
def replacing_functions(model: nn.Module, replacement: Callable[[str, Any], Function | None]) -> Iterator[None]:
    """Within the block, this thread calls `replacement(name, function)` in each global's place, if there is one."""
    classes = {cls for own in set(map(type, model.modules())) for cls in own.__mro__}
    files = [vars(sys.modules[name]) for name in {cls.__module__ for cls in classes} if name in sys.modules]
    active = dict(_ACTIVE.get())
    with ExitStack() as undo:
        with _LOCK:
            for names, name, value in [(file, *item) for file in files for item in file.copy().items()]:
                switch = value if type(value) is _Switch else _Switch(value)
                if new := replacement(name, switch.function):
                    names[name], active[switch], switch.users = switch, new, switch.users + 1
                    undo.callback(_release, names, name, switch)
        undo.callback(_ACTIVE.reset, _ACTIVE.set(active))
        yield


def _release(names: dict[str, Any], name: str, switch: _Switch) -> None:
    with _LOCK:
        switch.users -= 1
        if not switch.users and names.get(name) is switch:
            names[name] = switch.function
