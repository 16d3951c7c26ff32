"""Launch the stages of a plan."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.codegen.oracle import Operands, output_type
from qcompile.codegen.spec import EmbeddingSpec, KernelSpec, LinearSpec, RowSpec
from qcompile.codegen.triton import layout
from qcompile.codegen.triton.source import Source
from qcompile.codegen.triton.stage import FloatStage, Plan, Stage
from qcompile.runtime.gpu.counters import counters
from qcompile.runtime.gpu.launch import aligned, launch


def run(spec: KernelSpec, stages: Plan, x: Tensor, operands: Operands) -> Tensor:
    """Launch each stage on the result of the one before."""
    shape, dtype = output_type(spec, x)
    rows = math.prod(shape[:-1])
    if not rows:
        return x.new_empty(shape, dtype=dtype)
    arguments: dict[str, Any] = {"rows": rows}
    arguments |= {name: aligned(value) for name, value in operands._asdict().items() if isinstance(value, Tensor)}
    if not isinstance(spec, RowSpec):
        arguments |= zip(layout.tensor_types(spec.weight), operands.weight, strict=True)

    y = aligned(x.long() if isinstance(spec, EmbeddingSpec) else x.to(dtype))
    slots, order, height = rows, None, rows
    if isinstance(spec, LinearSpec) and operands.chosen is not None:
        height = rows // spec.fan  # until the product
        if isinstance(product := stages[-1], Stage) and product.sort:
            order, inputs, tiles = _sorted(product.sort, arguments["chosen"], spec.experts, product.rows)
            arguments["chosen"], slots, height = tiles, len(tiles), rows
            y = y.flatten(0, -2).index_select(0, inputs)
    for stage in stages:
        if isinstance(stage, FloatStage):
            y = _in_torch(spec, stage, y, arguments)
        elif stage.is_routed:
            y = _launch(stage, y, rows, stage.grid(slots * stage.rows), arguments)
        else:
            y = _launch(stage, y, height, stage.grid(height), arguments)
    return (y if order is None else torch.empty_like(y).index_copy_(0, order, y)).view(shape)


def _sorted(sort: Source, chosen: Tensor, experts: int, height: int) -> tuple[Tensor, Tensor, Tensor]:
    """Give each sorted row's choice and row of the input, and tiles `[slots, 3]`: an expert, a first row and an end."""
    rows = chosen.numel()
    choices, inputs = chosen.new_empty(rows), chosen.new_empty(rows)
    slots = chosen.new_empty(rows // height + experts + 1, 3)
    launch(sort, (experts + 1,), {"chosen": chosen, "choices": choices, "inputs": inputs, "slots": slots, "rows": rows})
    return choices, inputs, slots


def _launch(stage: Stage, x: Tensor, rows: int, grid: tuple[int, int], arguments: dict[str, Any]) -> Tensor:
    """Allocate what the stage writes, and launch it. Its scratch stays in `arguments`, for the next stage."""
    types = dict(stage.source.pointers)
    for name, width in (*stage.scratch, ("out", stage.width)):
        arguments[name] = x.new_empty(rows, width, dtype=types[name])
    if stage.splits > 1:
        arguments["counters"] = counters(x.device, grid[0])
    launch(stage.source, grid, arguments | {"x": x})
    return arguments["out"]


def _in_torch(spec: KernelSpec, stage: FloatStage, x: Tensor, arguments: dict[str, Any]) -> Tensor:
    if isinstance(spec, EmbeddingSpec):
        return F.embedding(x, arguments["weight"]).to(spec.dtype)
    assert isinstance(spec, LinearSpec)
    if lookup := stage.lookup:
        rows = spec.weight.rows
        weight = _launch(lookup, torch.arange(rows, device=x.device), rows, lookup.grid(rows), dict(arguments))
    else:
        weight = arguments["weight"].to(spec.dtype)
    with torch.autocast(x.device.type, enabled=False):  # the next stage was compiled for `spec.dtype`
        return F.linear(x, weight)
