"""Decide which weights are quantized and to what grid, from the scheme, `head_bits`, `ignore` and `overrides`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch.fx import Node

from qcompile.algorithms.format_grids import BlockGrid, Fp8Grid
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.tiers import encoding_for
from qcompile.ir.encodings import (
    BlockEncoding,
    Encoding,
    Iq4Encoding,
    KQuantEncoding,
    Mxfp4Encoding,
    Nvfp4Encoding,
    TieredEncoding,
)
from qcompile.ir.encodings.blocks import SUPER_BLOCK
from qcompile.ir.encodings.levels import IQ4
from qcompile.ir.nodes import args_of, chosen_of, is_layer, layer_name, layers_of, reachable, weight_of
from qcompile.ir.ops import EMBEDDINGS, EXPERTS, FLOAT_PRODUCTS, LINEARS, PRODUCTS, aten
from qcompile.ir.program import Constant, Program, constant_of, shape_of, type_of
from qcompile.passes.canonicalize.experts import RANKINGS
from qcompile.passes.recipe import Method, Recipe
from qcompile.report import some
from qcompile.scheme import FIXED_GROUPS, FLOAT_BITS, Scheme

_TRELLIS_BITS = (2, 3)  # where "auto" takes it. At 4 bits it would cost over a tenth of the speed
_ROUTER = "it is a router, where a small error picks another expert, so it stays in float"
_BLOCK_ENCODINGS: dict[str, type[BlockEncoding]] = {
    "nvfp4": Nvfp4Encoding,
    "mxfp4": Mxfp4Encoding,
    "k": KQuantEncoding,
    "iq4": Iq4Encoding,
}
_HEAD_BITS = 8
_TIERED_ROWS = 2048  # a smaller table saves few bytes, and all of its rows are likely
_AUTO_TABLE_BITS = {1: 3.5, 2: 3.5, 3: 4.5, 4: 5.5, 5: 6.5}  # by the body's bits, whose KL is then far larger

TABLE_BITS = (2.5, 3.0, 3.5, 4.0, 4.5, 5.0, 5.5, 6.0, 6.5, _HEAD_BITS)
"""The levels for `Requirements.table_bits`, in bits a weight with scales. All but the last are tiered."""


@dataclass(frozen=True, eq=False)
class WeightPlan:
    """One weight to quantize, with all the layers that share it."""

    weight: Constant
    layers: list[Node]
    scheme: Scheme
    grid: Grid
    is_table: bool  # an embedding table or the output head
    tiers: TieredEncoding | None = None  # the encoding of a tiered table, whose `grid` is that of the high bits

    @property
    def name(self) -> str:
        """The tensor's name in the source checkpoint."""
        return weight_of(self.layers[0]).meta["name"]

    @property
    def linears(self) -> list[Node]:
        return [layer for layer in self.layers if layer.target in PRODUCTS]

    @property
    def is_experts(self) -> bool:
        return self.layers[0].target in EXPERTS

    @property
    def format(self) -> Encoding:
        """The weight's encoding, unless its range needs wider scales. Experts are stacked along the rows."""
        columns = self.weight.type.shape[-1]
        return self.tiers or self.grid.encoding(self.weight.numel // columns, columns)


def plan_weights(program: Program, recipe: Recipe) -> list[WeightPlan]:
    """List the weights to quantize, in order of first use. The report notes those that stay in float."""
    if recipe.scheme is None and not any(recipe.exceptions.values()):
        return []
    sharers: dict[Constant, list[Node]] = {}
    for node in filter(is_layer, program.find(*FLOAT_PRODUCTS, aten.embedding.default)):
        weight = constant_of(weight_of(node))
        if type_of(node).dtype.is_floating_point and weight.numel:
            sharers.setdefault(weight, []).append(node)
    tables, choosers = tables_and_heads(program), routers(program)
    vocabularies, plans = {shape_of(layer)[-1] for layer in tables if layer.target in LINEARS}, []
    narrow = []
    for weight, layers in sharers.items():
        is_table = not tables.isdisjoint(layers)
        names = [layer_name(layer) for layer in layers]
        if not choosers.isdisjoint(layers) and recipe.exceptions.keys().isdisjoint(names):
            program.report.skip(names[0], _ROUTER)
            continue
        tiers = _tiers(recipe, weight, names, vocabularies) if is_table else None
        scheme = (
            Scheme(tiers.bits, tiers.group_size, symmetric=True) if tiers else _scheme(program, recipe, names, is_table)
        )
        if scheme is not None:
            if may_take_trellis(scheme, recipe) and scheme.bits in _TRELLIS_BITS and not is_table:
                scheme = replace(scheme, encoding="trellis")
            if scheme.is_gguf and weight.type.shape[-1] % SUPER_BLOCK:
                scheme = _in_small_blocks(scheme)
                narrow.append(names[0])
            plans.append(WeightPlan(weight, layers, scheme, _grid(scheme, recipe, weight), is_table, tiers))
    if narrow:
        why = f"{SUPER_BLOCK} does not divide their inputs, so they get IQ4_NL, Q5_0 or Q8_0"
        program.report.skip(f"blocks of {SUPER_BLOCK} for {some('layer', narrow)}", why)
    return plans


def _in_small_blocks(scheme: Scheme) -> Scheme:
    """What stands in for a GGUF type with blocks of 256: IQ4_NL, Q5_0 or Q8_0."""
    if scheme.bits <= 4:
        return replace(scheme, bits=4, group_size=32, encoding="iq4")
    return replace(scheme.with_bits(8), bits=5 if scheme.bits == 5 else 8)


def _grid(scheme: Scheme, recipe: Recipe, weight: Constant) -> Grid:
    if scheme.encoding == "fp8":
        return Fp8Grid.of(scheme.group_size, scheme.group_rows, recipe.scale_dtype)
    if scheme.encoding == "iq4" and weight.type.shape[-1] % SUPER_BLOCK:
        return Grid(scheme.bits, scheme.group_size, True, levels=IQ4, scale_dtype=recipe.scale_dtype)
    if kind := _BLOCK_ENCODINGS.get(scheme.encoding):
        return BlockGrid.of(kind, scheme.bits)
    return Grid(
        scheme.bits,
        scheme.group_size,
        scheme.symmetric,
        integer_zeros=not (recipe.method is Method.HQQ or scheme.bits == 1),
        scale_dtype=recipe.scale_dtype,
        positive_scales=recipe.positive_scales,
        trellis=scheme.encoding == "trellis",
    )


def _tiers(recipe: Recipe, weight: Constant, names: list[str], vocabularies: set[int]) -> TieredEncoding | None:
    """The encoding of a table that is to be tiered. "auto" takes a head, and any table of the same vocabulary."""
    rows, columns = weight.type.shape
    if recipe.scheme is None or not recipe.exceptions.keys().isdisjoint(names):
        return None
    if asked := [recipe.table_bits[name] for name in names if name in recipe.table_bits]:
        return encoding_for(rows, columns, max(asked)) if max(asked) < _HEAD_BITS else None
    is_measured = recipe.has_data and rows in vocabularies
    bits = _AUTO_TABLE_BITS.get(recipe.scheme.bits)
    if recipe.scheme.head_bits != "auto" or not bits or not is_measured or not can_be_tiered(rows, columns):
        return None
    return encoding_for(rows, columns, bits)


def may_take_trellis(scheme: Scheme, recipe: Recipe) -> bool:
    """Whether "auto" may. In groups of 16, integers have less error, and the CPU's kernels decode runs of 32."""
    return scheme.encoding == "auto" and recipe.trellis and (scheme.group_size or 0) % 32 == 0


def can_be_tiered(rows: int, columns: int) -> bool:
    """In a narrow table, the scales would take all that the low bits could."""
    return rows >= _TIERED_ROWS and encoding_for(rows, columns, TABLE_BITS[0]).likely_rows > 0


def tables_and_heads(program: Program) -> set[Node]:
    """The layers that `head_bits` covers: embeddings, and final linears with one output for each row of a table."""
    lookups = set(filter(is_layer, program.find(*EMBEDDINGS)))
    lengths = {type_of(weight_of(lookup)).shape[0] for lookup in lookups}
    lengths.update(*(x.meta.get("table_lengths", ()) for x in program.inputs))
    inner = reachable(x for node in program.find(*PRODUCTS) for x in node.all_input_nodes)  # what feeds some linear
    finals = [node for node in program.find(*LINEARS) if is_layer(node) and node not in inner]
    return lookups | {node for node in finals if type_of(node).shape[-1] in lengths}


def has_tied_table(program: Program) -> bool:
    layers = tables_and_heads(program)
    return len({constant_of(weight_of(layer)) for layer in layers}) < len(layers)


def untransformed(program: Program, recipe: Recipe) -> set[Node]:
    """The layers whose input is not rotated or scaled for their own sake."""
    safe = {node for node in layers_of(program) if layer_name(node) in recipe.safe_convolutions}
    return tables_and_heads(program) | routers(program) | safe


def routers(program: Program) -> set[Node]:
    """The router linears: the last ones before the choice of experts, or before the top-k that weighs them all."""
    if any(x.meta.get("feeds_router") for x in program.inputs):
        return set(program.find(*LINEARS))
    if choices := [chosen_of(node) for node in program.find(*EXPERTS)]:
        found = _last_linears([*choices, *program.find(aten.topk.default)])
    else:
        found = {x for ranking in program.find(*RANKINGS, aten.argmax.default) for x in _choosing_layers(ranking)}
    return found - tables_and_heads(program) if found else found


def _choosing_layers(ranking: Node) -> set[Node]:
    """Where experts are separate linears, a router's n outputs are ranked and then combined with n or more layers."""
    after = reachable([ranking], lambda node: (user for user in node.users if user.op != "output"))
    before, met = reachable([ranking]), reachable(after)
    others = sum(map(is_layer, met - before))
    ranked = shape_of(args_of(ranking)[0])
    return {x for x in _last_linears([ranking]) if is_layer(x) and (n := shape_of(x)[-1]) in ranked and n <= others}


def _last_linears(nodes: Iterable[Node]) -> set[Node]:
    reached = reachable(nodes, lambda x: () if is_layer(x) or x.target is aten.sym_size.int else x.all_input_nodes)
    return {node for node in reached if node.target in LINEARS}


def _scheme(program: Program, recipe: Recipe, names: list[str], is_table: bool) -> Scheme | None:
    """The scheme for a weight, or `None` for float. Layers that share it get the most bits asked for any of them."""
    asked = {name: recipe.exceptions[name] for name in names if name in recipe.exceptions}
    if ignored := [name for name, scheme in asked.items() if scheme is None]:
        for name in names:
            why = "it is ignored" if name in ignored else f"it shares its weight with {ignored[0]}, which is ignored"
            program.report.skip(name, why)
        return None
    if asked:
        widest = max(filter(None, asked.values()), key=lambda scheme: scheme.bits)
        return _on_float_inputs(widest) if is_table else widest
    if recipe.scheme is None or not is_table:
        return recipe.scheme
    asked_bits = recipe.scheme.head_bits if recipe.table_bits.keys().isdisjoint(names) else _HEAD_BITS
    bits = _HEAD_BITS if asked_bits == "auto" else asked_bits
    if bits == FLOAT_BITS:
        for name in names:
            program.report.skip(name, f"head_bits={FLOAT_BITS} leaves tables and the head in float")
        return None
    if bits < _HEAD_BITS:
        scheme = _on_float_inputs(recipe.scheme.with_bits(bits))
        return scheme if scheme.encoding in FIXED_GROUPS else replace(scheme, encoding="int")
    # Steps this fine gain nothing from a zero point, nor from groups once R1 has evened out each row.
    scheme = recipe.scheme.as_int8()
    return replace(scheme, group_size=None) if program.basis_changes["R1"] and not recipe.scheme.is_gguf else scheme


def _on_float_inputs(scheme: Scheme) -> Scheme:
    return replace(scheme, activation_bits=FLOAT_BITS, activation_group_size=None)
