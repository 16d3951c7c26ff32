"""Read and write a program's signature. Of a result's classes, only those of libraries' outputs are named."""

import math
import unicodedata
from typing import Annotated, Any

from msgspec import Meta, field, structs

from qcompile.formats.artifact.records import Malformed, Record, shown, within
from qcompile.formats.artifact.types import RANK_LIMIT, Count, SizeName, SizeNames
from qcompile.formats.artifact.vocabulary import DTYPES, NON_FINITE, lookup, name_in
from qcompile.ir.encoder_decoder import ENCODED, LOGITS, TOKENS
from qcompile.ir.language import Case, Documents, EncoderDecoder, LanguageModel, Positions, TokenTypes
from qcompile.ir.signature import Axis, Input, Kind, Numbers, Setting, Signature, Structure

_CASES = {case.name.lower(): case for case in Case}
_Positive = Annotated[int, Meta(gt=0)]


class StructureRecord(Record):
    kind: Kind
    children: tuple["StructureRecord", ...] = ()
    keys: tuple[str | int, ...] = ()
    value: bool | int | float | str | None = None
    non_finite: str | None = None  # in place of a `value` that JSON cannot hold
    class_name: str | None = field(default=None, name="class")


class SettingRecord(Record):
    name: str
    value: StructureRecord | None = None
    result: StructureRecord | None = None
    outputs: tuple[Count, ...] = ()


class AxisRecord(Record):
    size: SizeName
    low: int = 0
    high: int | None = None


class InputRecord(Record):
    name: str
    dtype: str
    shape: Annotated[list[Count | AxisRecord], RANK_LIMIT]
    default: int | Positions | None = None
    exact: bool = False
    numbers: Numbers | None = None


class LanguageModelRecord(Record):
    vocabulary: _Positive
    context: _Positive | None = None
    positions_skip_padding: bool = False
    positions_padding_id: int | None = None
    label_shift: Annotated[int, Meta(ge=0, le=1)] = 1
    longest_text: int | None = None
    uncaptured: tuple[str, ...] = ()
    zero_inputs: tuple[str, ...] = ()
    counts_padding: bool = False


class SignatureRecord(Record):
    positional: tuple[str, ...]
    arguments: StructureRecord
    inputs: tuple[InputRecord, ...]
    result: StructureRecord
    language_model: LanguageModelRecord | None = None
    attributes: tuple[str, ...] = ()
    documents: Documents | None = None
    token_types: TokenTypes | None = None
    defaulted: tuple[str, ...] = ()
    settings: tuple[SettingRecord, ...] = ()
    ignored: tuple[str, ...] = ()
    no_broadcast: tuple[tuple[tuple[Count, Count], ...], ...] = ()
    encoder_decoder: EncoderDecoder | None = None


def encode_signature(signature: Signature, sizes: SizeNames) -> SignatureRecord:
    """Describe a signature as a record. Plain fields are copied by name, so a new one is never silently dropped."""
    encoded: dict[str, Any] = {
        "arguments": _encode_structure(signature.arguments),
        "inputs": tuple(_encode_input(x, sizes) for x in signature.inputs),
        "result": _encode_structure(signature.result),
        "language_model": encode_language_model(signature.language_model),
        "settings": tuple(map(_encode_setting, signature.settings)),
    }
    return SignatureRecord(**vars(signature) | encoded)


def decode_signature(record: SignatureRecord) -> Signature:
    with within("the arguments"):
        arguments = _decode_structure(record.arguments)
        if arguments.kind is not Kind.DICT or count_tensors(arguments) != len(record.inputs):
            raise Malformed("they are not a dict that holds each input")
    with within("the result"):
        result = _decode_structure(record.result)
    inputs = tuple(map(_decode_input, record.inputs))
    if any(at >= len(inputs) or axis >= len(inputs[at].shape) for axes in record.no_broadcast for at, axis in axes):
        raise Malformed("no_broadcast names an axis that no input has")
    takes_tokens = len(inputs) == 3 and all(len(x.shape) == 2 and not x.dtype.is_floating_point for x in inputs)
    if record.language_model and not (takes_tokens and result.kind is Kind.TENSOR):
        raise Malformed("a language model must map three inputs of tokens to its logits")
    takes_decoder_tokens = any(x.name == TOKENS and len(x.shape) == 2 for x in inputs)
    if record.encoder_decoder and not (takes_decoder_tokens and {LOGITS, ENCODED} <= set(result.tensor_keys)):
        raise Malformed(f"an encoder-decoder must take {TOKENS}, and give {LOGITS} and {ENCODED}")
    limits = decode_language_model(record.language_model)
    decoded: dict[str, Any] = {"arguments": arguments, "inputs": inputs, "result": result, "language_model": limits}
    decoded["settings"] = tuple(_decode_setting(x, count_tensors(result)) for x in record.settings)
    return Signature(**structs.asdict(record) | decoded)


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
        tuple(sorted(name_in(_CASES, case) for case in limits.uncaptured)),
        limits.zero_inputs,
        limits.counts_padding,
    )


def decode_language_model(record: LanguageModelRecord | None) -> LanguageModel | None:
    if record is None:
        return None
    return LanguageModel(
        record.vocabulary,
        record.context,
        Positions(record.positions_skip_padding, record.positions_padding_id),
        record.label_shift,
        record.longest_text,
        frozenset(lookup(_CASES, name, "kind of call") for name in record.uncaptured),
        record.zero_inputs,
        record.counts_padding,
    )


def _encode_input(spec: Input, sizes: SizeNames) -> InputRecord:
    shape = [x if isinstance(x, int) else AxisRecord(sizes.of(x.name), x.low, x.high) for x in spec.shape]
    return InputRecord(spec.name, name_in(DTYPES, spec.dtype), shape, spec.default, spec.is_exact, spec.numbers)


def _decode_input(record: InputRecord) -> Input:
    shape = tuple(x if isinstance(x, int) else Axis(x.size, x.low, x.high) for x in record.shape)
    dtype = lookup(DTYPES, record.dtype, "dtype")
    return Input(record.name, shape, dtype, record.default, record.exact, record.numbers)


def _encode_setting(setting: Setting) -> SettingRecord:
    value, result = (None if x is None else _encode_structure(x) for x in (setting.value, setting.result))
    return SettingRecord(setting.name, value, result, setting.outputs)


def _decode_setting(record: SettingRecord, outputs: int) -> Setting:
    with within(f"the setting {shown(record.name)}"):
        value, result = (None if x is None else _decode_structure(x) for x in (record.value, record.result))
        if len(record.outputs) != (count_tensors(result) if result else 0) or any(x >= outputs for x in record.outputs):
            raise Malformed("its result does not fit the graph's outputs")
    return Setting(record.name, value, result, record.outputs)


def _encode_structure(structure: Structure) -> StructureRecord:
    if isinstance(structure.value, float) and not math.isfinite(structure.value):
        return StructureRecord(structure.kind, non_finite=str(structure.value))
    for key in structure.keys:
        if not isinstance(key, str | int):
            raise Malformed(f"an argument or result has the key {key!r}, which is not a string or an integer")
    children = tuple(map(_encode_structure, structure.children))
    return StructureRecord(structure.kind, children, structure.keys, structure.value, None, structure.class_name)


def _decode_structure(record: StructureRecord) -> Structure:
    kind, keys = record.kind, record.keys
    is_keyed = kind in (Kind.DICT, Kind.NAMED_TUPLE, Kind.RECORD)
    if kind in (Kind.TENSOR, Kind.VALUE) and record.children:
        raise Malformed(f"a {kind.value} has children")
    if len(keys) != len(set(keys)) or len(keys) != len(record.children) * is_keyed:
        raise Malformed(f"the keys of a {kind.value} do not match its children")
    for key in keys if kind is not Kind.DICT else ():
        if not (isinstance(key, str) and key.isidentifier() and unicodedata.is_normalized("NFKC", key)):
            raise Malformed(f"{shown(key)} is not a field's name")
    value = record.value if record.non_finite is None else lookup(NON_FINITE, record.non_finite, "float")
    return Structure(kind, tuple(map(_decode_structure, record.children)), keys, value, class_name=record.class_name)


def count_tensors(structure: Structure) -> int:
    return (structure.kind is Kind.TENSOR) + sum(map(count_tensors, structure.children))
