"""Keep a head's input in float where rounding it to int8, as CPU kernels do, would be heard in the probabilities.

No online rotation reaches a head, whose input may hold channels hundreds of times the size of their neighbours. Those
do not depend on the text, so the example shows them.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from qcompile.calibration.batch import Batch
from qcompile.calibration.walk import Walk
from qcompile.ir import ops
from qcompile.ir.nodes import args_of, constant_of, layer_name
from qcompile.ir.ops import qc
from qcompile.ir.program import Program
from qcompile.ir.rounding import Rounding
from qcompile.passes.layer_grids import tables_and_heads
from qcompile.report import Choice

_AUDIBLE = 0.005  # nats: half a percent of perplexity
_ROUNDED_TOGETHER = 64
_TOKENS = 32


def guard_heads(program: Program, inputs: Sequence[Tensor], device: torch.device) -> None:
    heads = sorted(node for node in tables_and_heads(program) if node.target is qc.linear.default)
    walk, report = Walk(program, [Batch(list(inputs))], [args_of(head)[0] for head in heads], device), program.report
    for head in heads:
        x, weight, bits, group_size, bias, order = args_of(head)
        rows = walk.read(x)[0][:_TOKENS].cpu()
        rows = rows if order is None else ops.permute_channels(rows, constant_of(order).load())
        both = torch.stack([rows, Rounding.of(8, min(group_size, _ROUNDED_TOGETHER), rows.shape[1])(rows)])
        offsets = constant_of(bias).float() if bias and bias.op == "get_attr" else None
        p, q = ops.linear(both, constant_of(weight).load().tensors(), bits, group_size, offsets, None).log_softmax(-1)
        if (divergence := float((p.exp() * (p - q)).sum(-1).mean())) > _AUDIBLE:
            name = layer_name(head)
            report.layers = [replace(x, exact_activations=True) if x.name == name else x for x in report.layers]
            why = f"on a CPU, rounding them to int8 would add a KL divergence of {divergence:.3f}"
            report.choices.append(Choice(f"float inputs for {name}", True, why))
