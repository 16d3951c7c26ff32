"""How a model is called: its nested arguments and results, as data that maps to the graph's flat lists of tensors."""

import dataclasses
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import NotCapturedError, QCompileError
from qcompile.ir.language import Documents, EncoderDecoder, LanguageModel, Positions, TokenTypes
from qcompile.system.libraries import new_output, output_name


class Kind(Enum):
    TENSOR = "tensor"
    VALUE = "value"  # None, a bool, a number or a string: fixed at capture
    TUPLE = "tuple"
    LIST = "list"
    DICT = "dict"
    NAMED_TUPLE = "named_tuple"
    RECORD = "record"  # a dataclass, such as transformers' `ModelOutput`


class Record(dict[str, Any]):
    """A substitute for a dataclass result whose class is not at hand. Read a field by attribute, key or position."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, index: int) -> Any:
        if not isinstance(index, int):
            raise KeyError(index)
        return self.to_tuple()[index]

    def to_tuple(self) -> tuple[Any, ...]:
        return tuple(value for value in self.values() if value is not None)


@dataclass(frozen=True)
class Structure:
    """A nested value with its tensors taken out."""

    kind: Kind
    children: tuple["Structure", ...] = ()
    keys: tuple[str | int, ...] = ()
    value: bool | int | float | str | None = None
    cls: type | None = field(default=None, compare=False)  # known only in the process that captured it
    class_name: str | None = field(default=None, compare=False)  # of an output of transformers or diffusers

    @property
    def tensor_keys(self) -> tuple[str | int | None, ...]:
        """The key of each tensor, in order, or `None` for one that does not lie directly under a key."""
        if self.kind is Kind.TENSOR:
            return (None,)
        pairs = zip_longest(self.keys, self.children)
        return tuple(key if child.kind is Kind.TENSOR else None for key, child in pairs for _ in child.tensor_keys)

    def fill(self, tensors: Iterator[Any]) -> Any:
        """The inverse of `flatten`."""
        if self.kind is Kind.TENSOR:
            return next(tensors)
        if self.kind is Kind.VALUE:
            return self.value
        items = [child.fill(tensors) for child in self.children]
        if self.kind in (Kind.TUPLE, Kind.LIST):
            return tuple(items) if self.kind is Kind.TUPLE else items
        if self.kind is Kind.NAMED_TUPLE:
            return (self.cls or namedtuple("Output", map(str, self.keys), rename=True))(*items)  # type: ignore[misc]
        fields = dict(zip(self.keys, items, strict=True))
        if self.cls is None and (output := new_output(self.class_name, fields)) is not None:
            return output
        return fields if self.kind is Kind.DICT else (self.cls or Record)(**fields)  # type: ignore[arg-type]


def flatten(value: object, *, skip_objects: bool = False) -> tuple[Structure, list[Tensor]]:
    """Split a nested value into its structure and tensors. With `skip_objects`, an object such as a cache is `None`."""
    if isinstance(value, Tensor):
        return Structure(Kind.TENSOR), [value]
    if value is None or isinstance(value, bool | int | float | str):
        return Structure(Kind.VALUE, value=value), []
    cls: type | None = None
    items: Mapping[Any, object]
    if dataclasses.is_dataclass(value):
        kind, cls = Kind.RECORD, type(value)
        items = {entry.name: getattr(value, entry.name) for entry in dataclasses.fields(value) if entry.init}
    elif isinstance(value, Mapping):
        kind, items = Kind.DICT, value
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        kind, cls, items = Kind.NAMED_TUPLE, type(value), dict(zip(value._fields, value, strict=True))
    elif isinstance(value, tuple | list):
        kind, items = Kind.TUPLE if isinstance(value, tuple) else Kind.LIST, dict(enumerate(value))
    elif skip_objects:
        return Structure(Kind.VALUE), []
    else:
        raise QCompileError(
            f"A {type(value).__name__} cannot be an argument or result of a graph, which takes tensors, numbers and "
            "strings, alone or in tuples, lists, dicts and dataclasses."
        )
    parts = [flatten(item, skip_objects=skip_objects) for item in items.values()]
    keys = () if kind in (Kind.TUPLE, Kind.LIST) else tuple(items)
    structure = Structure(kind, tuple(child for child, _ in parts), keys, None, cls, output_name(type(value)))
    return structure, [tensor for _, tensors in parts for tensor in tensors]


@dataclass(frozen=True)
class Axis:
    """A dynamic size. Axes with the same name are equal."""

    name: str
    low: int = 0
    high: int | None = None


class Numbers(Enum):
    """What may stand for an input that has no axes."""

    WHOLE = "whole"  # an integer tensor, or a Python number with no fraction
    ANY = "any"  # any other Python number too

    def include(self, value: object, dtype: torch.dtype) -> bool:
        if isinstance(value, Tensor):
            return dtype.is_floating_point and not value.ndim and value.dtype in (torch.int32, torch.int64)
        if isinstance(value, float):
            return dtype.is_floating_point and (self is Numbers.ANY or value.is_integer())
        return isinstance(value, int) and not isinstance(value, bool)


@dataclass(frozen=True)
class Input:
    """One tensor input of the graph."""

    name: str  # of the argument that holds it
    shape: tuple[int | Axis, ...]
    dtype: torch.dtype
    default: int | Positions | None = None  # what fills it when it is left out; `None` if it is required
    is_exact: bool = False  # the result depends on its integer dtype, so no other is converted to it
    numbers: Numbers | None = None  # those that give the same result as a tensor of its dtype

    def default_for(self, first: Tensor, mask: Tensor | None = None) -> Tensor:
        """Build this input's default value, shaped like the leading axes of the `first` input."""
        if isinstance(self.default, Positions):
            return self.default.of(first, mask).to(self.dtype)
        return first.new_full(first.shape[: len(self.shape)], self.default or 0, dtype=self.dtype)


@dataclass(frozen=True)
class Setting:
    """Another value than the example's for an argument, with which the model computes the same tensors."""

    name: str
    value: Structure | None  # `None` stands for leaving the argument out
    result: Structure | None = None  # the form of the result, if it changes, as under `return_dict=False`
    outputs: tuple[int, ...] = ()  # which of the graph's outputs fill that form


@dataclass(frozen=True)
class Signature:
    """The calls that a program accepts, and the form of its result."""

    positional: tuple[str, ...]  # the names that positional arguments take
    arguments: Structure  # a dict, by name
    inputs: tuple[Input, ...]
    result: Structure
    language_model: LanguageModel | None = None
    attributes: tuple[str, ...] = ()  # the model's public attributes, whose values are fixed in the graph
    documents: Documents | None = None  # `None` if the graph cannot reproduce what the model does
    token_types: TokenTypes | None = None  # `None` likewise, or if token types are an input of the graph
    defaulted: tuple[str, ...] = ()  # the arguments for which `None` is not the same as leaving them out
    settings: tuple[Setting, ...] = ()
    ignored: tuple[str, ...] = ()  # the arguments in which the model accepts a tensor and never reads it
    no_broadcast: tuple[tuple[tuple[int, int], ...], ...] = ()  # sets of (input, axis): all have size 1, or none has
    encoder_decoder: EncoderDecoder | None = None  # set if the graph can serve an encoder-decoder's `generate`

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
        """The graph's inputs for a call, which must be like the one that was captured."""
        return self.checked(self.tensors(args, kwargs))

    def tensors(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
        """Like `bind`, but without checking shapes and dtypes."""
        given = self.by_name(args, kwargs)
        captured = dict(zip(self.arguments.keys, self.arguments.children, strict=True))
        for name in (setting.name for setting in self._settings_in(given)):
            given.pop(name, None)
            captured.pop(name, None)
        for name in (name for name in self.ignored if isinstance(given.get(name), Tensor)):
            del given[name]
        for name, value in given.items():
            if name not in captured and (value is not None or name in self.defaulted):
                raise NotCapturedError(
                    f"The argument {name!r} is not supported: the model was compiled for "
                    f"{list(self.arguments.keys)}. Compile it with an example that passes this argument."
                )
        first = given.get(self.inputs[0].name) if self.inputs else None
        for spec in self.inputs:
            if spec.numbers and spec.numbers.include(number := given.get(spec.name), spec.dtype):
                given[spec.name] = torch.as_tensor(number, dtype=spec.dtype)
            if spec.default is None or not isinstance(first, Tensor):
                continue
            if (value := given.get(spec.name)) is None:
                mask = given.get("attention_mask")
                mask = mask if getattr(mask, "shape", None) == first.shape else None
                given[spec.name] = spec.default_for(first, mask)
            elif isinstance(spec.default, Positions) and getattr(value, "shape", None) == first[:1].shape:
                given[spec.name] = value.expand_as(first)
        tensors = []
        for key, expected in captured.items():
            structure, found = flatten(given.get(str(key)))
            if structure != expected or (key not in given and key in self.defaulted):
                problem = "differs from the example's in its value or nesting" if key in given else "is missing"
                raise NotCapturedError(f"The argument {key!r} {problem}. Pass it as it was at compile time.")
            tensors += found
        return tensors

    def _settings_in(self, named: Mapping[str, Any]) -> Iterator[Setting]:
        for setting in self.settings:
            if (value := named.get(setting.name)) is None:
                is_left_out = setting.name not in named or setting.name not in self.defaulted
                yield from [setting] * (is_left_out and setting.value is None)
            else:
                with suppress(QCompileError):  # an object is no setting, and is refused by name
                    yield from [setting] * (flatten(value)[0] == setting.value)

    def result_for(self, named: Mapping[str, Any], outputs: Sequence[Tensor]) -> Any:
        """Put the graph's `outputs` in the form that a call asks for."""
        match [setting for setting in self._settings_in(named) if setting.result]:
            case []:
                return self.result.fill(iter(outputs))
            case [Setting(result=Structure() as result, outputs=places)]:
                return result.fill(outputs[place] for place in places)
            case several:
                names = " and ".join(setting.name for setting in several)
                raise NotCapturedError(f"{names} cannot both differ from the example's. Pass one as it was then.")

    def separates(self, named: Mapping[str, Any]) -> bool:
        """Whether a call leaves out its mask, and holds packed documents that must not see each other."""
        positions, has_mask = named.get("position_ids"), any(x.name == "attention_mask" for x in self.inputs)
        if positions is None or not has_mask or named.get("attention_mask") is not None:
            return False
        is_cached = self.documents is Documents.APART_WITHOUT_CACHE and named.get("use_cache") is not False
        if self.documents is Documents.JOINED or is_cached or not (positions.diff() != 1).any():
            return False
        if self.documents is None:
            raise NotCapturedError(
                "The model's graph is not known to give the original's result where position_ids jump or start again. "
                "Pass an attention_mask, with a row for each document."
            )
        return True

    def by_name(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, Any]:
        if len(args) > len(self.positional):
            raise QCompileError(f"The model takes {list(self.positional)} by position, but got {len(args)} arguments.")
        named = dict(zip(self.positional, args, strict=False))
        if twice := named.keys() & kwargs.keys():
            raise QCompileError(f"The argument {min(twice)!r} is given both by position and by name.")
        return named | dict(kwargs)

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        """Whether the tensors have shapes that the graph takes."""
        sizes: dict[str, int] = {}
        fit = all(_fits(x, spec, sizes) for spec, x in zip(self.inputs, tensors, strict=True))
        return fit and not self._broadcast(tensors)

    def _broadcast(self, tensors: Sequence[Tensor]) -> list[str]:
        """The names of some inputs that would be broadcast against each other, where the graph cannot do that."""
        for axes in self.no_broadcast:
            if len({tensors[index].shape[axis] == 1 for index, axis in axes}) > 1:
                return [self.inputs[index].name for index, _ in axes]
        return []

    def checked(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Refuse inputs of the wrong shape or kind of dtype, and convert the rest to the captured dtypes."""
        sizes: dict[str, int] = {}
        for spec, tensor in zip(self.inputs, tensors, strict=True):
            if tensor.dtype != spec.dtype and not _converts(tensor, spec):
                raise NotCapturedError(
                    f"{spec.name!r} has dtype {tensor.dtype}, but the model takes {spec.dtype}, and converting it "
                    "could change the result."
                )
            if not _fits(tensor, spec, sizes):
                expected = ", ".join(_describe(axis, sizes) for axis in spec.shape)
                shape = list(tensor.shape)
                raise NotCapturedError(f"{spec.name!r} has shape {shape}, but the model takes [{expected}].")
        if names := self._broadcast(tensors):
            raise NotCapturedError(f"The graph cannot broadcast a size of 1 among {names}. Give them equal sizes.")
        return [tensor.to(spec.dtype) for spec, tensor in zip(self.inputs, tensors, strict=True)]


def _converts(tensor: Tensor, spec: Input) -> bool:
    """Whether the tensor may be cast to the input's dtype. Floats may be rounded; integers must keep their values."""
    if (tensor.is_floating_point(), tensor.is_complex()) != (spec.dtype.is_floating_point, spec.dtype.is_complex):
        return False
    if tensor.is_floating_point() or tensor.is_complex():
        return True
    return not spec.is_exact and (spec.dtype == torch.int64 or torch.equal(tensor.to(spec.dtype).long(), tensor.long()))


def _fits(tensor: Tensor, spec: Input, sizes: dict[str, int]) -> bool:
    """Whether the tensor has the input's shape. `sizes` gathers the named axes' sizes, which all inputs must share."""

    def fits(size: int, axis: int | Axis) -> bool:
        if isinstance(axis, int):
            return size == axis
        in_range = size >= axis.low and (axis.high is None or size <= axis.high)
        return in_range and sizes.setdefault(axis.name, size) == size

    return tensor.ndim == len(spec.shape) and all(map(fits, tensor.shape, spec.shape))


def _describe(axis: int | Axis, sizes: dict[str, int]) -> str:
    if isinstance(axis, int):
        return str(axis)
    if axis.high is not None:
        return f"{max(axis.low, 1)} to {axis.high}"
    if axis.low > 1:
        return f"{axis.low} or more"
    return f"any (here {sizes[axis.name]})" if axis.name in sizes else "any"
