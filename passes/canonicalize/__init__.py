"""Rewrite the many ways to write a linear, experts, a norm, an activation, RoPE and attention as one op each.

Each rule replaces a node by one with the same value, so a pattern that no rule knows is simply kept.
"""

from qcompile.ir.nodes import remove_dead
from qcompile.ir.program import Program
from qcompile.ir.state import RECURRENCES
from qcompile.passes.canonicalize import (
    attention,
    constants,
    copies,
    delays,
    dispatch,
    experts,
    linears,
    norms,
    recurrences,
    rope,
    scatters,
    unchosen,
    views,
)
from qcompile.passes.canonicalize.rewriting import apply_rules
from qcompile.passes.recipe import Recipe


def canonicalize(program: Program, recipe: Recipe | None = None) -> None:
    tidy = (*views.RULES, *scatters.RULES, *copies.RULES, *constants.RULES)
    views.drop_assumptions(program)
    views.take_sizes_from_inputs(program)
    dispatch.undo_grouping(program)
    # Only a decode step gains by these. Over a whole sequence, `conv1d` is much faster for a long or dilated kernel.
    convolutions = (recurrences.causal_conv, *delays.RULES) if program.signature.language_model else ()
    apply_rules(program.graph, (*tidy, *experts.RULES, *linears.RULES, *convolutions))
    linears.settle_widths(program)
    if program.find(*RECURRENCES):  # a norm of flattened heads is matched before `keep_leading_axes` splits it up
        apply_rules(program.graph, (*tidy, *recurrences.RULES, *norms.RULES))
    apply_rules(program.graph, (*tidy, *norms.RULES, linears.keep_leading_axes, *rope.RULES))
    apply_rules(
        program.graph,
        (*tidy, experts.by_token, unchosen.only_chosen, attention.Matcher(program), attention.grouped_heads),
    )
    remove_dead(program.graph)
