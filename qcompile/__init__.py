"""A quantizing compiler for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

from qcompile.errors import QCompileError, QCompileWarning
from qcompile.integrations import auto_classes
from qcompile.scheme import Scheme

if TYPE_CHECKING:
    from qcompile.api import compile
    from qcompile.loading import load
    from qcompile.model import CompiledModel

__all__ = ["CompiledModel", "QCompileError", "QCompileWarning", "Scheme", "compile", "load"]

_MODULES = {"CompiledModel": "model", "compile": "api", "load": "loading"}

auto_classes.register()


def __getattr__(name: str) -> Any:
    """What needs torch is imported on first use, so that the command answers `--help` at once."""
    if name not in _MODULES:
        raise AttributeError(f"module 'qcompile' has no attribute {name!r}")
    return getattr(importlib.import_module(f"qcompile.{_MODULES[name]}"), name)
