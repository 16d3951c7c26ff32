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
from qcompile.ir.weights import finite
from qcompile.passes.layer_grids import WeightPlan
from qcompile.passes.recipe import Recipe

_POSITIONS = 1024  # of the head's inputs, whose logits are computed


class TableStatistics:
    """What the solver knows of a table.

    Args:
        rows: its head's inputs, `[tokens, K]` for each batch. Give none for a table that is only looked up.
    """

    def __init__(self, plan: WeightPlan, rows: Sequence[Tensor], recipe: Recipe) -> None:
        self._plan, context, ranks = plan, recipe.context, recipe.context.journal.ranks
        self.table = tiers.Table.of(finite(plan.weight.load().detach().to(context.device), plan.name), recipe.seed)
        self.hessian: Tensor | None = None
        sensitivities = None
        if rows and (tokens := statistics.token_count(rows, ranks)):
            sample = torch.cat(list(rows))[:: -(-tokens // _POSITIONS)]
            logits = _logits_from(plan.linears[0], context.device)
            sensitivities = ranks.summed(self.table.sensitivities(sample, logits))
            self.hessian = statistics.hessian(rows, ranks)
        self._priority = tiers.priorities(self.table, sensitivities, context.foreign_tokens())

    def quantized(self) -> PackedWeight:
        assert self._plan.tiers
        return tiers.tiered(self.table, self._plan.tiers, self._priority, self.hessian)


def _logits_from(head: Node, device: torch.device) -> Callable[[Tensor], Tensor]:
    """The function from the head's products to logits: its bias, and any scale or soft cap after it."""
    placement, last = Placement(device, (torch.float16, torch.bfloat16, torch.float64)), head
    while (user := only_user(last)) and is_pointwise(user) and shape_of(user) == shape_of(head):
        if not all(x is last or is_constant(x) for x in user.all_input_nodes):
            break
        last = user
    added = placement(constant_of(bias).load()) if is_constant(bias := bias_of(head)) else 0.0
    return lambda products: evaluate(last, {head: products.add_(added)}, placement).reshape(products.shape)
