"""A `quantization_config`, whose fields are checked as they are read."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from qcompile.errors import QCompileError


class UnsupportedError(QCompileError):
    """The checkpoint may be intact, but qcompile does not read its variant of the format."""


@dataclass(frozen=True)
class Settings:
    data: dict[str, Any]
    path: str = "quantization_config"

    def get(self, key: str, kind: type, default: Any = None) -> Any:
        """Read a field of type `kind`, which is required unless it has a default. `null` counts as absent."""
        value = default if self.data.get(key) is None else self.data[key]
        if type(value) is not kind:
            raise QCompileError(f"{self.path}.{key} must be of type {kind.__name__}, not {value!r:.60}")
        return value

    def one_of(self, key: str, known: Collection[Any], default: Any = None) -> Any:
        """Read a field that must have one of the `known` values. Text is compared in lower case."""
        value = default if self.data.get(key) is None else self.data[key]
        value = value.lower() if isinstance(value, str) else value
        if not any(type(value) is type(choice) and value == choice for choice in known):
            choices = ", ".join(map(repr, known))
            raise UnsupportedError(f"{self.path}.{key} is {value!r:.60}, and qcompile reads only {choices}")
        return value

    def group_size(self, columns: int, default: int | None = None) -> int:
        if (size := self.get("group_size", int, default)) < 1 and size != -1:
            raise QCompileError(f"{self.path}.group_size is {size}")
        return columns if size == -1 else min(size, columns)

    def sizes(self, key: str, *, required: bool = False) -> list[int]:
        """Read the height and width of a block. An older config has them as text, such as "128x128"."""
        value = self.data.get(key)
        sizes = list(map(int, str(value).split("x"))) if re.fullmatch(r"\d{1,9}x\d{1,9}", str(value)) else value
        if sizes is None and not required:
            return []
        if type(sizes) is not list or len(sizes) != 2 or not all(type(size) is int and size > 0 for size in sizes):
            raise QCompileError(f"{self.path}.{key} must be two positive sizes, not {value!r:.60}")
        return sizes

    def part(self, key: str) -> "Settings":
        return Settings(self.get(key, dict, {}), f"{self.path}.{key}")

    def parts(self, key: str) -> dict[str, "Settings"]:
        """Read a field that holds several objects, by name or as a list."""
        listed = self.data.get(key)
        data = {str(i): x for i, x in enumerate(listed)} if type(listed) is list else self.get(key, dict, {})
        whole = Settings(data, f"{self.path}.{key}")
        return {name: whole.part(name) for name in whole.data}

    def texts(self, key: str) -> list[str]:
        value = self.data.get(key)
        return [value] if isinstance(value, str) else list(map(str, self.get(key, list, [])))

    def matches(self, expression: str, name: str, *, anywhere: bool = False) -> bool:
        try:
            return (re.search if anywhere else re.match)(expression, name) is not None
        except re.error as error:
            raise QCompileError(f"{self.path} holds {expression!r:.100}, which is no regular expression") from error
