"""Convert an op's arguments to and from JSON, and check those that are read against the op's schema.

FX prints a graph's arguments into Python source. So a keyword must be one of the schema's, and a string one of the
format's own words or an einsum equation.
"""

import math
import operator
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx import Node

from qcompile.formats.artifact.records import Malformed, is_number, shown
from qcompile.formats.artifact.vocabulary import DTYPES, LAYOUTS, MEMORY_FORMATS, NON_FINITE, WORDS, lookup, name_in
from qcompile.ir.interpreter import CPU
from qcompile.ir.ops import aten
from qcompile.ir.program import constant_of, is_constant, is_tensor
from qcompile.system.torch_private import OpOverload, schema_of

ASSERTIONS = (aten._assert_scalar.default, aten._assert_async.msg)
ASSERTION_MESSAGE = "The inputs do not meet a condition that the model sets on them."

_EQUATION = re.compile(r"[a-zA-Z,. ]{0,256}(->[a-zA-Z. ]{0,256})?")
_TAGGED: dict[str, Mapping[str, Any]] = {
    "dtype": DTYPES,
    "layout": LAYOUTS,
    "memory_format": MEMORY_FORMATS,
    "float": NON_FINITE,
    "device": {"model": CPU},  # whichever device the model runs on
}
_TAGS = {torch.dtype: "dtype", torch.layout: "layout", torch.memory_format: "memory_format"}


def encode_argument(value: object, numbers: Mapping[Node, int]) -> object:
    """Turn an argument into JSON data. `numbers` gives each node's position in the graph."""
    if isinstance(value, Node):
        return {"node": numbers[value]}
    if isinstance(value, list | tuple):
        return [encode_argument(item, numbers) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if isinstance(value, complex):
        return {"complex": [value.real, value.imag]}
    if isinstance(value, torch.device):
        return {"device": "model"}
    if tag := _TAGS.get(type(value)):
        return {tag: name_in(_TAGGED[tag], value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise Malformed(f"an argument of type {type(value).__name__} has no form in a file")


def decode_argument(value: Any, nodes: Sequence[Node], *, in_list: bool = False) -> Any:
    """The inverse of `encode_argument`. `nodes` are the nodes that have been decoded so far."""
    if value is None or isinstance(value, bool | str) or is_number(value):
        return value
    if isinstance(value, list) and not in_list:
        return [decode_argument(item, nodes, in_list=True) for item in value]
    if isinstance(value, dict) and len(value) == 1:
        ((tag, content),) = value.items()
        if tag == "node":
            return earlier(content, nodes)
        if tag == "complex" and isinstance(content, list) and len(content) == 2 and all(map(is_number, content)):
            return complex(*content)
        return lookup(lookup(_TAGGED, tag, "kind of argument"), content, tag)
    raise Malformed(f"{shown(value)} is not an argument")


def earlier(number: object, nodes: Sequence[Node]) -> Node:
    if type(number) is not int or not 0 <= number < len(nodes):
        raise Malformed(f"{shown(number)} is not the number of an earlier node")
    return nodes[number]


def is_packed(value: object) -> bool:
    return is_constant(value) and constant_of(value).format is not None


def is_dense(value: object) -> bool:
    return is_tensor(value) and not is_packed(value)


def is_scalar(value: object) -> bool:
    """Whether an argument is a number, or a node that computes one."""
    if not isinstance(value, Node):
        return isinstance(value, int | float)
    if isinstance(value.target, OpOverload):
        return signature_of(value.target).results in (("int",), ("float",), ("bool",), ("number",))
    return not is_tensor(value) and value.target is not operator.getitem


@dataclass(frozen=True)
class OpSignature:
    """An op's schema, with types as torch spells them."""

    types: dict[str, str]  # of the arguments, in order
    positional: int
    required: frozenset[str]
    results: tuple[str, ...]


@cache
def signature_of(op: OpOverload) -> OpSignature:
    arguments = schema_of(op).arguments
    return OpSignature(
        {argument.name: str(argument.real_type) for argument in arguments},  # type: ignore[attr-defined]
        sum(not argument.kwarg_only for argument in arguments),
        frozenset(argument.name for argument in arguments if not argument.has_default_value()),
        tuple(str(result.type) for result in schema_of(op).returns),
    )


def check_call(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    signature = signature_of(op)
    if len(args) > signature.positional:
        raise Malformed(f"{op} takes {signature.positional} arguments by position, not {len(args)}")
    given = dict(zip(signature.types, args, strict=False))
    for name in kwargs:
        if name in given or name not in signature.types:
            raise Malformed(f"{op} does not take the keyword {shown(name)} here")
    given |= kwargs
    if missing := signature.required - given.keys():
        raise Malformed(f"{op} lacks its argument {min(missing)!r}")
    fits = _fits_exactly if op.namespace == "qcompile" else _fits
    for name, value in given.items():
        if not (_is_allowed_text(op, value) and fits(value, signature.types[name])):
            found = "a node of another kind" if isinstance(value, Node) else shown(value)
            raise Malformed(f"{op} cannot take {found} for its argument {name!r}")


def _is_allowed_text(op: OpOverload, value: object) -> bool:
    if not isinstance(value, str):
        return True  # no op here takes a list of strings, so `_fits` refuses one
    if op is aten.einsum.default:
        return bool(_EQUATION.fullmatch(value))
    return value is ASSERTION_MESSAGE if op in ASSERTIONS else value in WORDS


_NUMERIC = ("Tensor", "number", "int", "float", "bool")  # a number may stand for a tensor, as in `x * 2`
_LITERALS = {"str": str, "ScalarType": torch.dtype, "Layout": torch.layout, "Device": torch.device}
_LITERALS |= {"MemoryFormat": torch.memory_format}


def _fits(value: Any, kind: str) -> bool:
    if kind.startswith("Optional["):
        return value is None or _fits(value, kind[len("Optional[") : -1])
    if kind.startswith("List["):
        item = kind[len("List[") : -1]
        if isinstance(value, list):
            return item != "str" and all(_fits(entry, item) for entry in value)
        return item == "int" and _fits(value, item)  # as in `stride=2`
    if kind in _LITERALS:
        return isinstance(value, _LITERALS[kind])
    if kind == "int" and isinstance(value, float):
        return False
    if kind in ("Tensor", "number") and isinstance(value, complex):
        return True
    return (kind == "Tensor" and is_dense(value)) or (kind in _NUMERIC and is_scalar(value))


def _fits_exactly(value: Any, kind: str) -> bool:
    """Check an argument of a qcompile op. Kernels are generated from these, so each type must match exactly."""
    if kind in ("Tensor", "Optional[Tensor]"):
        return is_dense(value) or (value is None and kind != "Tensor")
    if kind == "List[Optional[Tensor]]":
        return is_packed(value)
    if kind == "List[int]":
        return isinstance(value, list) and all(_fits_exactly(item, "int") for item in value)
    if kind == "int":
        return type(value) is int and 0 <= value < 2**31
    if kind == "float":
        return is_number(value)
    return type(value) is (_LITERALS | {"bool": bool})[kind]
