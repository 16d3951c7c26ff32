"""A KV cache of 8 or 4 bits, and R3, which prepares keys for it: `(q H) (k H)' = q k'` for an orthogonal `H`.

The forward graph rounds keys and values too, so that it computes what decoding through the cache does.
"""

from qcompile.ir.nodes import args_of, describe, insert, shape_of, type_of
from qcompile.ir.ops import qc
from qcompile.ir.program import Program
from qcompile.passes.recipe import Recipe, Rotation
from qcompile.scheme import FLOAT_BITS


def rotate_keys(program: Program, recipe: Recipe) -> None:
    """R3 stands after RoPE, so no weight can take it in."""
    if Rotation.R3 not in recipe.rotations:
        return
    for node in (attentions := program.find(qc.attention.default)):
        for position, x in enumerate(args_of(node)[:2]):
            block = 1 << shape_of(x)[-1].bit_length() - 1
            node.update_arg(position, insert(node, qc.hadamard.default, x, block, type=type_of(x)))
        program.report.rotations["R3"] += 1
    if not attentions:
        program.report.skip("R3", "the graph has no attention that qcompile recognises")


def round_cache(program: Program, recipe: Recipe) -> None:
    if recipe.kv_bits == FLOAT_BITS:
        return
    report, attentions = program.report, program.find(qc.attention.default)
    if not (attentions and program.signature.language_model):
        why = (
            "the graph has no attention that qcompile recognises" if not attentions else "this model keeps no KV cache"
        )
        return report.skip(f"kv_bits={recipe.kv_bits}", why)
    for node in attentions:
        _, k, v, _, mask, _, causal, *_ = args_of(node)
        if mask or not causal:
            report.skip(f"kv_bits={recipe.kv_bits} at {describe(node)}", "no cache serves an attention with its mask")
            continue
        for position, x in ((1, k), (2, v)):
            node.update_arg(position, insert(node, qc.round_cache.default, x, recipe.kv_bits, type=type_of(x)))
        report.kv_bits = recipe.kv_bits
