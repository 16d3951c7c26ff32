"""Snapshots of a module's attributes, to detect changes and to undo them."""

import hashlib
import itertools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from enum import Enum
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from qcompile.system.torch_private import registries_of, version_of

DEPTH = 4  # of containers within an attribute
PLAIN = (type(None), bool, int, float, complex, str, bytes, Enum, slice, range, type(...), torch.dtype)
CONTAINERS = (dict, list, tuple, set, frozenset, deque)
LIBRARIES = ("torch", "transformers", "diffusers")

_OPAQUE_PACKAGES = sys.stdlib_module_names - {"types", "argparse", "collections"}  # as for a logger or a queue
_EMPTY: dict[Any, Any] = {}
_BASE_ATTRIBUTES = frozenset(vars(nn.Module()))


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def is_record(value: object) -> bool:
    """Whether it is a plain data object, such as a config, that its attributes describe in full."""
    return hasattr(value, "__dict__") and not callable(value) and package_of(type(value)) not in _OPAQUE_PACKAGES


def is_dense(value: object) -> bool:
    """Whether it is an ordinary strided tensor or parameter, and no subclass."""
    return type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided  # type: ignore[attr-defined]


def items_of(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def class_data(cls: type) -> Iterator[tuple[type, str, object]]:
    """The data attributes of a class and its bases, except of bases from torch, transformers or Python."""
    for base in (x for x in cls.__mro__ if package_of(x) not in (*LIBRARIES, *_OPAQUE_PACKAGES)):
        for name, value in vars(base).items():
            if not (name.startswith(("__", "_abc_")) or callable(value) or hasattr(value, "__get__")):
                yield base, name, value


def public_names(model: nn.Module) -> tuple[str, ...]:
    """The public names of a model's data, tensors and submodules, and of the properties that its class adds."""
    bases = [base for base in type(model).__mro__ if package_of(base) not in LIBRARIES]
    names = set(vars(model)).union(*registries_of(model))
    names |= {name for _, name, _ in class_data(type(model))}
    names |= {name for base in bases for name, value in vars(base).items() if isinstance(value, property)}
    return tuple(sorted(name for name in names - _BASE_ATTRIBUTES if not name.startswith("_")))


class Attributes:
    """A snapshot of everything that modules or arguments hold. It can tell if that has changed, and undo it."""

    def __init__(self, *roots: object) -> None:
        self.leaves: list[Any] = []  # tensors, and whatever else is not looked into
        self._containers: list[Any] = []
        self._of_classes: list[tuple[type, str, object]] = []
        seen, pending = set[int](), deque((root, 0) for root in roots)
        while pending:
            value, depth = pending.popleft()
            if isinstance(value, PLAIN) or id(value) in seen or depth > DEPTH:
                continue
            seen.add(id(value))
            if isinstance(value, LazyModuleMixin):  # its first call changes its class, for good
                continue
            if isinstance(value, nn.Module):
                self._of_classes += (data := list(class_data(type(value))))
                pending += [(vars(value), 0), *((item, 1) for *_, item in data)]
            elif isinstance(value, CONTAINERS):
                self._containers.append(value)
                pending += ((item, depth + 1) for item in items_of(value))
            elif is_record(value) and not isinstance(value, Tensor):
                pending.append((vars(value), depth))
            else:
                self.leaves.append(value)
        self._views = list(map(items_of, self._containers))
        self._copies: list[Any] = list(map(_shallow_copy, self._containers))
        self._tensors = list(filter(is_dense, self.leaves))
        self.data = [x.detach() for x in self._tensors]  # which an assignment to `.data` leaves alone
        self._versioned = [x for x in self._tensors if not x.is_inference()]
        self._values, self._versions = self._now()

    def _now(self) -> tuple[list[object], list[int]]:
        values = list(itertools.chain.from_iterable(self._views))
        values += (vars(cls).get(name) for cls, name, _ in self._of_classes)
        return values, list(map(version_of, self._versioned))

    def unchanged(self) -> bool:
        values, versions = self._now()
        return versions == self._versions and _same(values, self._values)

    def restore(self) -> None:
        """Undo every assignment since the snapshot. In-place writes to tensors are not undone."""
        for container, old in zip(self._containers, self._copies, strict=True):
            if isinstance(container, tuple | frozenset) or _same(items_of(container), items_of(old)):
                continue
            container.clear()
            if isinstance(container, dict):
                for key, item in old.items():
                    container[key] = item
            else:
                (container.update if isinstance(container, set) else container.extend)(old)
        for cls, name, value in self._of_classes:
            if vars(cls).get(name) is not value:
                setattr(cls, name, value)
        for tensor, data in zip(self._tensors, self.data, strict=True):
            if tensor.untyped_storage() is not data.untyped_storage():
                tensor.data = data


def _shallow_copy(container: Any) -> Any:
    if not container:  # as most of a module's dicts of hooks are
        return _EMPTY
    return dict(container) if isinstance(container, dict) else list(container)


def _same(values: Any, others: Any) -> bool:
    return len(values) == len(others) and all(map(is_, values, others))


def settings_of(model: nn.Module) -> str:
    """A fingerprint of a model's numbers, flags and strings. transformers' modules are left to their config."""
    found = {}
    for path, module in model.named_modules():
        if (package := package_of(type(module))) != "transformers":
            held = {name: value for _, name, value in reversed(list(class_data(type(module))))} | vars(module)
            names = (x for x in held.keys() - _BASE_ATTRIBUTES if package != "torch" or not x.startswith("_"))
            found[path] = _described({name: held[name] for name in names}, 0)
    return repr(found)


def settings_digest(model: nn.Module) -> str:
    """A hash of `settings_of`. A part's graph is right only for the settings that it was captured with."""
    return hashlib.sha256(settings_of(model).encode()).hexdigest()[:16]


def _described(value: Any, depth: int) -> str:
    if isinstance(value, PLAIN):
        return repr(value)
    if depth > DEPTH or isinstance(value, Tensor):
        return "?"
    if isinstance(value, Mapping):
        return repr(sorted(f"{_described(key, depth + 1)}: {_described(x, depth + 1)}" for key, x in value.items()))
    if isinstance(value, CONTAINERS):
        items = [_described(item, depth + 1) for item in value]
        return repr(sorted(items) if isinstance(value, set | frozenset) else items)
    if is_record(value) and package_of(type(value)) not in LIBRARIES:
        return _described(vars(value), depth)
    return getattr(value, "__name__", "?") if callable(value) else "?"
