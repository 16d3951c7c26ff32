"""Find the values that a module's code can read besides its arguments and attributes, such as globals and closures.

They could change without a part's graph noticing. The code is read and not run, and any value that is not known to be
fixed counts. The code of torch, transformers and diffusers is trusted.
"""

import dis
import functools
from collections.abc import Iterator
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.frontend.attributes import (
    CONTAINERS,
    DEPTH,
    LIBRARIES,
    PLAIN,
    class_data,
    is_record,
    items_of,
    package_of,
)
from qcompile.system.torch_private import SUBMODULES

_PURE = (*LIBRARIES, "builtins", "math", "operator", "_operator", "functools", "itertools", "typing", "abc", "einops")
_OPEN_ENDED = ("globals", "eval", "exec", "open")  # of the builtins
_IMPORTS_AND_GLOBALS = ("LOAD_GLOBAL", "STORE_GLOBAL", "IMPORT_NAME")


def outside_value(module: nn.Module) -> str | None:
    """Return the name of one outside value, or `None` if there is none."""
    return next(_Search(module).held(module, "", 0), None)


class _Search:
    """A walk over a module's attributes and code. Each method yields the names of the outside values that it finds."""

    def __init__(self, module: nn.Module) -> None:
        self._modules = set(map(id, module.modules()))
        self._classes = {cls for inner in module.modules() for cls in type(inner).__mro__}
        self._seen: set[int] = set()

    def held(self, value: Any, name: str, depth: int) -> Iterator[str]:
        """Search an attribute. Its data is no outside value, since `Attributes` detects any change to it."""
        if isinstance(value, (*PLAIN, Tensor, torch.device)):
            return
        if depth > DEPTH:
            yield name
        elif isinstance(value, nn.Module):
            yield from self._instance(value, 0) if id(value) in self._modules else [name]
        elif isinstance(value, CONTAINERS):
            for item in items_of(value):
                yield from self.held(item, name, depth + 1)
        elif is_record(value):
            yield from self._instance(value, depth)
        else:
            yield from self._unwatched(value, name)

    def _instance(self, value: object, depth: int) -> Iterator[str]:
        if not self._is_new(value):
            return
        is_trusted = package_of(type(value)) in LIBRARIES
        for name, item in vars(value).items():
            if not is_trusted or callable(item) or name == SUBMODULES:
                yield from self.held(item, name, depth + 1)
        for _, name, item in class_data(type(value)):
            yield from self.held(item, name, depth + 1) if isinstance(value, nn.Module) else [name]
        for cls in filter(self._is_new, type(value).__mro__):
            for name, item in vars(cls).items():
                method = item.fget if isinstance(item, property) else getattr(item, "__func__", item)
                if isinstance(method, FunctionType) and (not name.startswith("__") or name == "__call__"):
                    yield from self._function(method)

    def _unwatched(self, value: Any, name: str) -> Iterator[str]:
        """Search a value that `Attributes` does not see. Only code is fixed: even a number's name may be rebound."""
        if isinstance(value, FunctionType):
            yield from self._function(value)
        elif isinstance(value, MethodType):
            yield from self._unwatched(value.__self__, name)
            yield from self._unwatched(value.__func__, name)
        elif isinstance(value, functools.partial):
            for item in (value.func, *value.args, *value.keywords.values()):
                yield from () if isinstance(item, PLAIN) else self._unwatched(item, name)
        elif not (id(value) in self._modules or self._is_pure(value)):
            yield name

    def _is_pure(self, value: Any) -> bool:
        if isinstance(value, ModuleType):
            return _is_pure_package(value.__name__)
        if isinstance(value, BuiltinFunctionType):
            is_free = isinstance(value.__self__, ModuleType | type | None)  # and no method of a list, say
            return is_free and _is_pure_package(value.__module__ or "")
        if isinstance(value, type):
            return value in self._classes or package_of(value) in _PURE
        return callable(value) and not isinstance(value, nn.Module) and package_of(type(value)) in LIBRARIES

    def _function(self, function: FunctionType) -> Iterator[str]:
        if not self._is_new(function):
            return
        if isinstance(inner := getattr(function, "__wrapped__", None), FunctionType):
            yield from self._function(inner)
        if _is_pure_package(function.__globals__.get("__name__", "")):
            return
        yield from (name for name in vars(function) if not name.startswith("__"))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            yield from [name] if cell == CellType() else self._unwatched(cell.cell_contents, name)
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            if not isinstance(default, PLAIN):
                yield from self._unwatched(default, f"a default of {function.__name__}")
        for op, name in _names_in(function.__code__):
            if op == "LOAD_GLOBAL" and name in function.__globals__:
                yield from self._unwatched(function.__globals__[name], name)
            elif name in _OPEN_ENDED if op == "LOAD_GLOBAL" else not _is_pure_package(name):
                yield name

    def _is_new(self, value: object) -> bool:
        is_new = id(value) not in self._seen
        self._seen.add(id(value))
        return is_new


def _is_pure_package(name: str) -> bool:
    return name.partition(".")[0] in _PURE


def _names_in(code: CodeType) -> Iterator[tuple[str, str]]:
    yield from ((x.opname, x.argval) for x in dis.get_instructions(code) if x.opname in _IMPORTS_AND_GLOBALS)
    for inner in (x for x in code.co_consts if isinstance(x, CodeType)):
        yield from _names_in(inner)
