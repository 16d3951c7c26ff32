"""Look rope's `cos` and `sin` up in one table. That takes two launches a token, and computing them takes seven."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx import Node

from qcompile.ir.nodes import args_of, insert, reachable
from qcompile.ir.ops import RESHAPES, aten
from qcompile.ir.program import is_tensor, shape_of, type_of
from qcompile.runtime.tables import position_table

_MOST_BYTES = 2**25  # the launches are not worth more memory than this
_ALIGNMENT = 8  # in elements, for the kernels' loads


def with_angle_table(module: fx.GraphModule, angles: Iterable[Node], context: int, device: torch.device) -> None:
    """Replace a step's `angles` by rows of a table for `context` positions, if that is small. Positions are clamped."""
    graph = module.graph
    positions = graph.find_nodes(op="placeholder")[2]
    sources = sorted(x for x in set(map(unviewed, angles)) if _is_a_row_for_each_position(x, positions))
    widths = [int(shape_of(x)[2]) + -int(shape_of(x)[2]) % _ALIGNMENT for x in sources]
    dtypes = {type_of(x).dtype for x in sources}
    if len(dtypes) != 1 or context * sum(widths) * dtypes.pop().itemsize > _MOST_BYTES:
        return
    tables = (position_table(module, x, range(context), device) for x in sources)
    module.register_buffer("angles", torch.cat([F.pad(x, (0, -x.shape[1] % _ALIGNMENT)) for x in tables], 1))
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()  # sessions on other streams will read it
    with graph.inserting_before(sources[0]):
        rows, start = graph.call_function(_rows, (graph.get_attr("angles"), positions)), 0
    for x, width in zip(sources, widths, strict=True):
        x.replace_all_uses_with(insert(x, aten.slice.Tensor, rows, 2, start, start + shape_of(x)[2], type=type_of(x)))
        start += width


def unviewed(node: Node) -> Node:
    """Each layer has its own view of the angles that all of them share."""
    return unviewed(args_of(node)[0]) if node.target in RESHAPES else node


def _is_a_row_for_each_position(node: Node, positions: Node) -> bool:
    values = reachable([node], lambda x: filter(is_tensor, x.all_input_nodes))
    inputs = {x for x in values if x.op == "placeholder"}
    return inputs <= {positions} and len(shape_of(node)) == 3 and shape_of(node)[:2] == shape_of(positions)


def _rows(table: Tensor, positions: Tensor) -> Tensor:
    return F.embedding(positions.clamp(0, len(table) - 1), table)
