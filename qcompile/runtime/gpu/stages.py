"""Launch the stages of a plan."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from qcompile.codegen.oracle import Operands, output_type
from qcompile.codegen.spec import EmbeddingSpec, KernelSpec, LinearSpec, RowSpec
from qcompile.codegen.triton import layout
from qcompile.codegen.triton.stage import FloatStage, Plan, Stage
from qcompile.runtime.gpu.counters import counters
from qcompile.runtime.gpu.launch import aligned, launch
from qcompile.runtime.gpu.routing import sort_by_expert


def run(spec: KernelSpec, stages: Plan, x: Tensor, operands: Operands, *, is_sorted: bool = False) -> Tensor:
    """Launch each stage on the result of the one before. `is_sorted` says how the stages take experts' rows."""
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
        if is_sorted:
            tile = next(stage.rows for stage in stages if isinstance(stage, Stage) and stage.is_routed)
            order, tiles = sort_by_expert(operands.chosen, spec.experts, tile)
            arguments["chosen"], slots, height = tiles, len(tiles), rows
            y = y.flatten(0, -2)[order // spec.fan]
    for stage in stages:
        if isinstance(stage, FloatStage):
            y = _in_torch(spec, stage, y, arguments)
        elif stage.is_routed:
            y = _launch(stage, y, rows, stage.grid(slots * stage.rows), arguments)
        else:
            y = _launch(stage, y, height, stage.grid(height), arguments)
    return (y if order is None else torch.empty_like(y).index_copy_(0, order, y)).view(shape)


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
