"""Read and write `assembly.json`: a `SplitModel`, whose graphs replace modules and weights in the model's own code."""

import math
from collections.abc import Mapping, Sequence

from msgspec import field

from qcompile.formats.artifact.graph import GraphRecord, decode_graph, encode_graph
from qcompile.formats.artifact.records import Malformed, Record, shown, within
from qcompile.formats.artifact.signature import LanguageModelRecord, decode_language_model, encode_language_model
from qcompile.formats.artifact.vocabulary import DTYPES, lookup, name_in
from qcompile.ir.nodes import is_layer, weight_of
from qcompile.ir.program import Constant, constant_of, shape_of
from qcompile.ir.split_model import ATTENTIONS, Origin, SplitModel, WeightUse


class PartRecord(Record):
    module: str
    graph: GraphRecord
    settings: str | None = None


class WeightUseRecord(Record):
    names: tuple[str, ...]
    graph: GraphRecord
    transposed: bool = False
    spare: bool = False
    kernel: tuple[int, ...] = ()


class FloatRecord(Record):
    name: str
    constant: int


class SplitModelRecord(Record):
    model_class: str
    dtype: str
    attention: str | None = None
    language_model: LanguageModelRecord | None = None
    parts: list[PartRecord] = field(default_factory=list)
    weight_uses: list[WeightUseRecord] = field(default_factory=list, name="stands")
    floats: list[FloatRecord] = field(default_factory=list)


def encode_split_model(model: SplitModel, numbers: Mapping[Constant, int]) -> SplitModelRecord:
    return SplitModelRecord(
        model.origin.name,
        name_in(DTYPES, model.dtype),
        model.origin.attention,
        encode_language_model(model.language_model),
        [PartRecord(name, encode_graph(x, numbers), model.settings.get(name)) for name, x in model.parts.items()],
        [
            WeightUseRecord(x.names, encode_graph(x.program, numbers), x.is_transposed, x.is_fallback, x.kernel)
            for x in model.weight_uses
        ],
        [FloatRecord(name, numbers[constant]) for name, constant in model.floats.items()],
    )


def decode_split_model(record: SplitModelRecord, constants: Sequence[Constant]) -> SplitModel:
    if record.attention not in (None, *ATTENTIONS):
        raise Malformed(f"the attention {shown(record.attention)} is not one that the format knows")
    parts, weight_uses, floats = {}, [], {}
    for part in record.parts:
        with within(f"the part {shown(part.module)}"):
            parts[part.module] = decode_graph(part.graph, constants)
    for number, use in enumerate(record.weight_uses):
        with within(f"weight use {number}"):
            program = decode_graph(use.graph, constants)
            last = program.outputs[0] if len(program.outputs) == 1 else None
            if not (use.names and last and is_layer(last) and constant_of(weight_of(last)).format):
                raise Malformed("it is not one packed layer of a parameter")
            if min(use.kernel, default=1) < 1 or shape_of(weight_of(last))[1] % math.prod(use.kernel):
                raise Malformed("its layer cannot take the patches of its kernel")
            weight_uses.append(WeightUse(use.names, program, use.transposed, use.spare, use.kernel))
    for entry in record.floats:
        if not 0 <= entry.constant < len(constants) or constants[entry.constant].format:
            raise Malformed(f"there is no float constant {entry.constant}")
        floats[entry.name] = constants[entry.constant]
    limits = decode_language_model(record.language_model)
    dtype = lookup(DTYPES, record.dtype, "dtype")
    settings = {part.module: part.settings for part in record.parts if part.settings}
    origin = Origin(record.model_class, record.attention)
    return SplitModel(origin, parts, weight_uses, floats, dtype, limits, settings=settings)
