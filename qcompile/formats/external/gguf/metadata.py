"""What a GGUF file says of a model's architecture: its metadata, checked as it is read, and its tensors' shapes."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy

from qcompile.errors import QCompileError

ARCH = "{arch}."  # how `gguf.Keys` starts the keys of an architecture
REQUIRED: Any = object()

_MOST_COUNT = 2**12  # layers, heads or experts
_MOST_SIZE = 2**20  # channels
_MOST_POSITIONS = 2**31 - 1


def role_of(tensor: str) -> str:
    """A GGUF tensor's name without its layer, such as "attn_q.weight"."""
    return re.sub(r"^blk\.\d+\.", "", tensor)


def layer_of(tensor: str) -> int | None:
    return int(found[1]) if (found := re.match(r"blk\.(\d{1,9})\.", tensor)) else None


@dataclass(frozen=True)
class Metadata:
    """Keys are those of `gguf.Keys`. RoPE's factors are settings too, so they are here, under their tensors' names."""

    arch: str
    shapes: Mapping[str, tuple[int, ...]]  # of each tensor, in torch's order
    values: dict[str, Any] = field(default_factory=dict)
    taken: set[str] = field(default_factory=set)

    def shape(self, role: str) -> tuple[int, ...] | None:
        """The shape of the first tensor with this role, if there is one."""
        return next((shape for name, shape in self.shapes.items() if role_of(name) == role), None)

    def name(self, key: str) -> str:
        """A key as the file spells it."""
        return key.replace(ARCH, f"{self.arch}.")

    def get(self, key: str, kind: type, default: Any = REQUIRED) -> Any:
        """Take a value of type `kind`. A list that has one value for all layers counts as that value."""
        self.taken.add(key)
        if key not in self.values:
            if default is REQUIRED:
                raise QCompileError(f"its metadata lacks {self.name(key)}")
            return default
        value = self.values[key]
        is_uniform = isinstance(value, list) and value and value.count(value[0]) == len(value)
        return self._checked(key, value[0] if is_uniform else value, kind)

    def each(self, key: str, kind: type, length: int) -> list[Any]:
        """Take `length` values of type `kind`. One value stands for all."""
        if not isinstance(values := self.values.get(key), list):
            return [self.get(key, kind)] * length
        self.taken.add(key)
        if len(values) < length:
            raise QCompileError(f"its {self.name(key)} has {len(values)} values, and the model needs {length}")
        return [self._checked(key, value, kind) for value in values[:length]]

    def _checked(self, key: str, value: Any, kind: type) -> Any:
        if kind is bool and value in (0, 1):
            return bool(value)
        if kind is float and type(value) in (int, float) and 0 <= value < 1e38:
            return float(str(numpy.float32(value)))  # the shortest number that has this float32
        is_length = key.endswith(("context_length", "sliding_window"))
        most = _MOST_POSITIONS if is_length else _MOST_COUNT if key.endswith(("count", "_kv", "layers")) else _MOST_SIZE
        if (kind is str and isinstance(value, str)) or (kind is int and type(value) is int and 0 <= value <= most):
            return value
        wanted = {int: f"an integer from 0 to {most}", float: "a finite number, 0 or more", bool: "true or false"}
        raise QCompileError(f"its {self.name(key)} is {value!r:.60}, which is not {wanted.get(kind, 'text')}")


def agree(a: Any, b: Any) -> bool:
    """Whether two settings are equal, as far as float32 tells. `None`, 0 and an empty list all mean none."""
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(agree, a, b))
    if isinstance(a, int | float) and isinstance(b, int | float) and float in (type(a), type(b)):
        return math.isclose(a, b, rel_tol=1e-5)
    return a == b or not (a or b)
