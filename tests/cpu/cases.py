"""Random weights and operands for a spec, and what the kernel must give, in float64."""

import torch
import torch.nn.functional as F

from qcompile.codegen.cpu.source import rounds_activations
from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import FloatFormat, LinearSpec, Norm, RowSpec
from qcompile.ir import ops
from qcompile.ir.encodings import TableEncoding, TrellisEncoding, Zero


def random_weight(form):
    """The weight, and its values worked out here from the codes."""
    if isinstance(form, FloatFormat):
        weight = (torch.randn(form.rows, form.columns) * form.columns**-0.5).to(form.dtype)
        return weight, weight.double()
    levels, groups = 2**form.bits, (form.rows, form.groups)
    codes = torch.randint(levels, (form.rows, form.columns))
    table = torch.tensor(form.levels) if isinstance(form, TableEncoding | TrellisEncoding) else None
    scales = (torch.randn(groups) * 4 / levels * form.columns**-0.5).to(form.scale_dtype)
    zeros = {
        Zero.IMPLIED: None,
        Zero.INTEGER: torch.randint(levels, groups),
        Zero.FLOAT: (torch.rand(groups) * levels).to(form.scale_dtype),
        Zero.OFFSET: (torch.rand(groups) * levels * scales).to(form.scale_dtype),
    }[form.zero]
    group = torch.arange(form.columns) // form.group_size
    indices = form.indices(codes) if isinstance(form, TrellisEncoding) else codes
    values = (codes if table is None else table[indices]).double()
    scale, zero = scales.double()[:, group], form.implied_zero if zeros is None else zeros.double()[:, group]
    values = values * scale - zero if form.zero is Zero.OFFSET else (values - zero) * scale
    return form.pack(codes, scales, zeros), values


def random_operands(spec, stored=()):
    linear = isinstance(spec, LinearSpec)
    width, transform = (spec.weight.columns, spec.prologue) if linear else (spec.width, spec.transform)
    return Operands(
        stored,
        torch.randn(spec.weight.rows) if linear and spec.bias else None,
        1 + 0.3 * torch.randn(width) if transform.gain else None,
        0.3 * torch.randn(width) if transform.shift else None,
        torch.randperm(width).int() if transform.permute else None,
    )


def transformed(transform, x, operands):
    x = x.double()
    if transform.norm:
        x = ops.norm(x, operands.gain, operands.shift, transform.eps, transform.norm is Norm.LAYER)
    elif transform.gain:
        x = x * operands.gain
    if transform.hadamard:
        x = ops.hadamard(x, transform.hadamard)
    return x if operands.order is None else x[..., operands.order]


def expected(spec, x, values, operands):
    """The exact result, and how far from it each element may lie."""
    if isinstance(spec, RowSpec):
        y = transformed(spec.transform, x, operands)
        return y, 2e-6 * y.abs().amax(-1, keepdim=True).expand_as(y)
    x = transformed(spec.prologue, x, operands)
    slack = 2e-6 * x.abs().amax(-1, keepdim=True).expand_as(x)
    if rounds_activations(spec):  # half a step, of a scale set by at most 63 neighbours on each side
        slack = slack + F.max_pool1d(x.abs().flatten(0, -2), 127, 1, 63).view_as(x) / 254
    y, bound = x @ values.T, slack @ values.abs().T + 1e-6
    if spec.bias:
        y = y + operands.bias
    if spec.activation:  # none has a slope above 1.13
        n = spec.outputs
        active, error = spec.activation(y[..., :n]), 1.13 * bound[..., :n] + 1e-6 * y[..., :n].abs()
        if spec.gated:
            y, bound = active * y[..., n:], error * (y[..., n:].abs() + bound[..., n:]) + active.abs() * bound[..., n:]
        else:
            y, bound = active, error
    if spec.residual:
        y = y + operands.residual
    return y, bound + 1e-6 * y.abs()


def check(kernel, x, values, operands):
    spec = kernel.spec
    if isinstance(spec, LinearSpec) and spec.residual:
        operands = operands._replace(residual=torch.randn(*x.shape[:-1], spec.outputs))
    y = kernel(x, operands)
    exact, bound = expected(spec, x, values, operands)
    assert y.shape == exact.shape and y.dtype == torch.float32 and y.is_contiguous()
    assert ((y - exact).abs() <= bound).all(), f"{spec} is off by {((y - exact).abs() / bound).max():.3g} bounds"
    return y
