"""Quantize a tiered table from its head's inputs."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from qcompile.algorithms import tiers
from qcompile.calibration import statistics
from qcompile.ir.encodings import PackedWeight
from qcompile.ir.interpreter import Placement, evaluate
from qcompile.ir.nodes import bias_of, is_pointwise, only_user
from qcompile.ir.program import constant_of, is_constant, shape_of
from qcompile.passes.layer_grids import WeightPlan
from qcompile.passes.recipe import Recipe

_POSITIONS = 1024  # of the head's inputs, whose logits are computed


def tiered_table(
    plan: WeightPlan, weight: Tensor, rows: Sequence[Tensor], recipe: Recipe
) -> tuple[PackedWeight, Tensor | None]:
    """Quantize the plan's `weight`, and give the Hessian of `rows` too. Those are its head's inputs, if it has any."""
    assert plan.tiers
    table, ranks = tiers.Table.of(weight, recipe.seed), recipe.context.journal.ranks
    hessian = sensitivities = None
    if rows and (tokens := statistics.token_count(rows, ranks)):
        sample = torch.cat([batch[:: -(-tokens // _POSITIONS)] for batch in rows])
        sensitivities = ranks.summed(table.sensitivities(sample, _logits_from(plan.linears[0], weight.device)))
        hessian = statistics.hessian(rows, ranks)
    priority = tiers.priorities(table, sensitivities, recipe.context.foreign_tokens())
    return tiers.tiered(table, plan.tiers, priority, hessian), hessian


def _logits_from(head: Node, device: torch.device) -> Callable[[Tensor], Tensor]:
    """The function from the head's products to logits: its bias, and any scale or soft cap after it."""
    placement, last = Placement(device, (torch.float16, torch.bfloat16, torch.float64)), head
    while (user := only_user(last)) and is_pointwise(user) and shape_of(user) == shape_of(head):
        if not all(x is last or is_constant(x) for x in user.all_input_nodes):
            break
        last = user
    added = placement(constant_of(bias).load()) if is_constant(bias := bias_of(head)) else 0.0
    return lambda products: evaluate(last, {head: products.add_(added)}, placement).reshape(products.shape)
