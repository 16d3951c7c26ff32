"""Round keys and values to 8 or 4 bits, as the KV cache stores them.

The rounding is an op of the graph, so a forward call gives the same result as decoding through the cache.
"""

from qcompile.ir.nodes import args_of, describe, has_cacheable_mask, insert
from qcompile.ir.ops import qc
from qcompile.ir.program import Program, type_of
from qcompile.passes.absorb_latents import latent_of
from qcompile.passes.recipe import Recipe
from qcompile.scheme import FLOAT_BITS


def round_cache(program: Program, recipe: Recipe) -> None:
    if recipe.kv_bits == FLOAT_BITS:
        return
    report, attentions = program.report, program.find(qc.attention.default)
    if not (attentions and program.signature.language_model):
        why = "this model keeps no KV cache" if attentions else "the graph has no attention that qcompile recognises"
        return report.skip(f"kv_bits={recipe.kv_bits}", why)
    for node in attentions:
        _, k, v, *_ = args_of(node)
        if not has_cacheable_mask(node):
            report.skip(f"kv_bits={recipe.kv_bits} at {describe(node)}", "no cache serves an attention with its mask")
            continue
        if latent_of(program, node):
            report.skip(f"kv_bits={recipe.kv_bits} at {describe(node)}", "its cache holds a latent, which is smaller")
            continue
        for position, x in ((1, k), (2, v)):
            node.update_arg(position, insert(node, qc.round_cache.default, x, recipe.kv_bits, type=type_of(x)))
        report.kv_bits = recipe.kv_bits
