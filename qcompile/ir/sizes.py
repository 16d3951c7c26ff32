"""A dynamic size of a loaded program. A captured program has sympy's expressions, but sympy is slow to import."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self


class NamedSize:
    """Stands for a `sympy.Symbol`, which sympy's functions make of it. There is one object for each name."""

    _known: ClassVar[dict[str, Any]] = {}
    name: str

    def __new__(cls, name: str) -> Self:
        if name not in cls._known:
            size = super().__new__(cls)
            size.name = name
            cls._known.setdefault(name, size)
        return cls._known[name]

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return NamedSize, (self.name,)

    def __repr__(self) -> str:
        return self.name

    def __mul__(self, factor: Any) -> Any:
        return self if factor == 1 else self._sympy_() * factor

    __rmul__ = __mul__

    def xreplace(self, values: Mapping[Any, Any]) -> Any:
        return values.get(self, self)

    def _sympy_(self) -> Any:
        import sympy

        return sympy.Symbol(self.name, integer=True, positive=True)
