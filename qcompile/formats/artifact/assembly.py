"""`assembly.json`: the graphs that stand in for the modules and weights of a model that keeps its own code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from qcompile.formats.artifact.graph import GraphRecord, decode_graph, encode_graph
from qcompile.formats.artifact.records import Malformed, shown, within
from qcompile.formats.artifact.signature import LanguageModelRecord, decode_language_model, encode_language_model
from qcompile.formats.artifact.vocabulary import DTYPES, lookup, name_in
from qcompile.ir.assembly import Assembly, Origin, Stand
from qcompile.ir.nodes import constant_of, is_layer, weight_of
from qcompile.ir.program import Constant

ATTENTIONS = ("eager", "sdpa")  # any other name may stand for code on a hub


@dataclass(frozen=True)
class PartRecord:
    module: str
    graph: GraphRecord
    settings: str | None = None


@dataclass(frozen=True)
class StandRecord:
    names: list[str]
    graph: GraphRecord
    transposed: bool = False
    spare: bool = False


@dataclass(frozen=True)
class FloatRecord:
    name: str
    constant: int


@dataclass(frozen=True)
class AssemblyRecord:
    model_class: str
    dtype: str
    attention: str | None = None
    language_model: LanguageModelRecord | None = None
    parts: list[PartRecord] = field(default_factory=list)
    stands: list[StandRecord] = field(default_factory=list)
    floats: list[FloatRecord] = field(default_factory=list)


def encode_assembly(assembly: Assembly, numbers: Mapping[Constant, int]) -> AssemblyRecord:
    return AssemblyRecord(
        assembly.origin.name,
        name_in(DTYPES, assembly.dtype),
        assembly.origin.attention,
        encode_language_model(assembly.language_model),
        [PartRecord(name, encode_graph(x, numbers), assembly.settings.get(name)) for name, x in assembly.parts.items()],
        [
            StandRecord(list(x.names), encode_graph(x.program, numbers), x.is_transposed, x.is_spare)
            for x in assembly.stands
        ],
        [FloatRecord(name, numbers[constant]) for name, constant in assembly.floats.items()],
    )


def decode_assembly(record: AssemblyRecord, constants: Sequence[Constant]) -> Assembly:
    if record.attention not in (None, *ATTENTIONS):
        raise Malformed(f"the attention {shown(record.attention)} is not one that the format knows")
    parts, stands, floats = {}, [], {}
    for part in record.parts:
        with within(f"the part {shown(part.module)}"):
            parts[part.module] = decode_graph(part.graph, constants)
    for number, stand in enumerate(record.stands):
        with within(f"stand {number}"):
            program = decode_graph(stand.graph, constants)
            last = program.outputs[0] if len(program.outputs) == 1 else None
            if not (stand.names and last and is_layer(last) and constant_of(weight_of(last)).format):
                raise Malformed("it is not one packed layer of a parameter")
            stands.append(Stand(tuple(stand.names), program, stand.transposed, stand.spare))
    for entry in record.floats:
        if not 0 <= entry.constant < len(constants) or constants[entry.constant].format:
            raise Malformed(f"there is no float constant {entry.constant}")
        floats[entry.name] = constants[entry.constant]
    limits = decode_language_model(record.language_model)
    dtype = lookup(DTYPES, record.dtype, "dtype")
    settings = {part.module: part.settings for part in record.parts if part.settings}
    origin = Origin(record.model_class, record.attention)
    return Assembly(origin, parts, stands, floats, dtype, limits, settings=settings)
