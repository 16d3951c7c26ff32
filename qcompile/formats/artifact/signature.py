"""How the model is called, as data. A result's classes are not kept: only its nesting and its keys."""

import math
import unicodedata
from dataclasses import asdict, dataclass, field

from qcompile.formats.artifact.records import Malformed, shown, within
from qcompile.formats.artifact.types import SizeNames, decode_shape
from qcompile.formats.artifact.vocabulary import DTYPES, NON_FINITE, lookup, name_in
from qcompile.ir.language import Case, Documents, LanguageModel, Positions, TokenTypes
from qcompile.ir.signature import Axis, Input, Kind, Signature, Structure

_KINDS = {
    "tensor": Kind.TENSOR,
    "value": Kind.VALUE,
    "tuple": Kind.TUPLE,
    "list": Kind.LIST,
    "dict": Kind.DICT,
    "named_tuple": Kind.NAMED_TUPLE,
    "record": Kind.RECORD,
}
_DOCUMENTS = {
    "joined": Documents.JOINED,
    "apart": Documents.APART,
    "apart_without_cache": Documents.APART_WITHOUT_CACHE,
}
_CASES = {
    "forward": Case.FORWARD,
    "no_mask": Case.NO_MASK,
    "no_positions": Case.NO_POSITIONS,
    "labels": Case.LABELS,
    "extras": Case.EXTRAS,
}


@dataclass(frozen=True)
class StructureRecord:
    kind: str
    children: list["StructureRecord"] = field(default_factory=list)
    keys: list[str | int] = field(default_factory=list)
    value: bool | int | float | str | None = None
    non_finite: str | None = None  # in place of a `value` that JSON cannot hold


@dataclass(frozen=True)
class AxisRecord:
    size: str
    low: int = 0
    high: int | None = None


@dataclass(frozen=True)
class PositionsRecord:
    skips_padding: bool = False
    padding_id: int | None = None


@dataclass(frozen=True)
class InputRecord:
    name: str
    dtype: str
    shape: list[int | AxisRecord]
    default: int | PositionsRecord | None = None
    exact: bool = False


@dataclass(frozen=True)
class TokenTypesRecord:
    lookup: int | None = None
    is_added: bool = False


@dataclass(frozen=True)
class LanguageModelRecord:
    vocabulary: int
    context: int | None = None
    positions_skip_padding: bool = False
    positions_padding_id: int | None = None
    label_shift: int = 1
    longest_text: int | None = None
    uncaptured: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class SignatureRecord:
    positional: list[str]
    arguments: StructureRecord
    inputs: list[InputRecord]
    result: StructureRecord
    language_model: LanguageModelRecord | None = None
    attributes: list[str] = field(default_factory=list)
    documents: str | None = None
    token_types: TokenTypesRecord | None = None
    defaulted: list[str] = field(default_factory=list)


def encode_signature(signature: Signature, sizes: SizeNames) -> SignatureRecord:
    def axis(size: int | Axis) -> int | AxisRecord:
        return size if isinstance(size, int) else AxisRecord(sizes.of(size.name), size.low, size.high)

    def encoded(x: Input) -> InputRecord:
        default = PositionsRecord(**asdict(x.default)) if isinstance(x.default, Positions) else x.default
        return InputRecord(x.name, name_in(DTYPES, x.dtype), list(map(axis, x.shape)), default, x.is_exact)

    return SignatureRecord(
        list(signature.positional),
        _encode_structure(signature.arguments),
        list(map(encoded, signature.inputs)),
        _encode_structure(signature.result),
        encode_language_model(signature.language_model),
        list(signature.attributes),
        name_in(_DOCUMENTS, signature.documents) if signature.documents else None,
        TokenTypesRecord(**asdict(signature.token_types)) if signature.token_types else None,
        list(signature.defaulted),
    )


def encode_language_model(limits: LanguageModel | None) -> LanguageModelRecord | None:
    if limits is None:
        return None
    return LanguageModelRecord(
        limits.vocabulary,
        limits.context,
        limits.positions.skips_padding,
        limits.positions.padding_id,
        limits.label_shift,
        limits.longest_text,
        sorted(name_in(_CASES, case) for case in limits.uncaptured),
    )


def decode_language_model(record: LanguageModelRecord | None) -> LanguageModel | None:
    if record is None:
        return None
    if record.vocabulary < 1 or (record.context is not None and record.context < 1):
        raise Malformed("a language model's vocabulary and context must be positive")
    if record.label_shift not in (0, 1):
        raise Malformed("a language model's label_shift must be 0 or 1")
    return LanguageModel(
        record.vocabulary,
        record.context,
        Positions(record.positions_skip_padding, record.positions_padding_id),
        record.label_shift,
        record.longest_text,
        frozenset(lookup(_CASES, name, "kind of call") for name in record.uncaptured),
    )


def _encode_structure(structure: Structure) -> StructureRecord:
    kind = name_in(_KINDS, structure.kind)
    if isinstance(structure.value, float) and not math.isfinite(structure.value):
        return StructureRecord(kind, non_finite=str(structure.value))
    for key in structure.keys:
        if not isinstance(key, str | int):
            raise Malformed(f"an argument or result has the key {key!r}, which is not a string or an integer")
    return StructureRecord(
        kind, list(map(_encode_structure, structure.children)), list(structure.keys), structure.value
    )


def decode_signature(record: SignatureRecord) -> Signature:
    with within("the arguments"):
        arguments = _decode_structure(record.arguments)
        if arguments.kind is not Kind.DICT or count_tensors(arguments) != len(record.inputs):
            raise Malformed("they are not a dict that holds each input")
    with within("the result"):
        result = _decode_structure(record.result)
    inputs = tuple(map(_decode_input, record.inputs))
    takes_tokens = len(inputs) == 3 and all(len(x.shape) == 2 and not x.dtype.is_floating_point for x in inputs)
    if record.language_model and not (takes_tokens and result.kind is Kind.TENSOR):
        raise Malformed("a language model must map three inputs of tokens to its logits")
    limits = decode_language_model(record.language_model)
    documents = None if record.documents is None else lookup(_DOCUMENTS, record.documents, "way with documents")
    types = TokenTypes(**asdict(record.token_types)) if record.token_types else None
    positional, attributes = tuple(record.positional), tuple(record.attributes)
    return Signature(
        positional, arguments, inputs, result, limits, attributes, documents, types, tuple(record.defaulted)
    )


def _decode_input(record: InputRecord) -> Input:
    decode_shape([size if isinstance(size, int) else size.size for size in record.shape])
    shape = (size if isinstance(size, int) else Axis(size.size, size.low, size.high) for size in record.shape)
    default = Positions(**asdict(record.default)) if isinstance(record.default, PositionsRecord) else record.default
    return Input(record.name, tuple(shape), lookup(DTYPES, record.dtype, "dtype"), default, record.exact)


def _decode_structure(record: StructureRecord) -> Structure:
    kind = lookup(_KINDS, record.kind, "kind of structure")
    is_keyed = kind in (Kind.DICT, Kind.NAMED_TUPLE, Kind.RECORD)
    if kind in (Kind.TENSOR, Kind.VALUE) and record.children:
        raise Malformed(f"a {record.kind} has children")
    if len(record.keys) != len(set(record.keys)) or len(record.keys) != len(record.children) * is_keyed:
        raise Malformed(f"the keys of a {record.kind} do not match its children")
    for key in record.keys if kind is not Kind.DICT else ():
        if not (isinstance(key, str) and key.isidentifier() and unicodedata.is_normalized("NFKC", key)):
            raise Malformed(f"{shown(key)} is not a field's name")
    value = record.value if record.non_finite is None else lookup(NON_FINITE, record.non_finite, "float")
    return Structure(kind, tuple(map(_decode_structure, record.children)), tuple(record.keys), value)


def count_tensors(structure: Structure) -> int:
    return (structure.kind is Kind.TENSOR) + sum(map(count_tensors, structure.children))
