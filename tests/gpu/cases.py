"""Random operands for a spec, and its result in float64 from the codes before they were packed."""

import math
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from weights import random_published

from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import FloatFormat, LinearSpec, Norm, RowSpec
from qcompile.ir.encodings import BlockEncoding, Fp8Encoding, TableEncoding, TrellisEncoding, Zero
from qcompile.runtime.gpu import TritonTarget

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BFLOAT16 = pytest.param(torch.bfloat16, marks=pytest.mark.gpu)  # the interpreter has none


def random_weight(form, scale=1.0):
    """The weight, and its float64 values."""
    if isinstance(form, FloatFormat):
        weight = (torch.randn(form.rows, form.columns) * scale / form.columns**0.5).to(form.dtype)
        return weight, weight.double()
    if isinstance(form, BlockEncoding | Fp8Encoding):
        weight = random_published(form)
        return weight, weight.dequantize().double()
    top, grid = 2**form.bits, (form.rows, form.groups)
    codes = torch.randint(top, (form.rows, form.columns))
    table = torch.tensor(form.levels) if isinstance(form, TableEncoding) else None
    scales = (torch.rand(grid) + 0.5) * torch.randn(grid).sign() * scale * 3 / top / form.columns**0.5
    scales = scales.to(form.scale_dtype)
    zeros = {
        Zero.IMPLIED: None,
        Zero.INTEGER: torch.randint(top, grid),
        Zero.FLOAT: ((torch.rand(grid) * 1.4 - 0.2) * top).to(form.scale_dtype),
        Zero.OFFSET: (torch.rand(grid) * top * scales.roll(1, 1)).to(form.scale_dtype),
    }[form.zero]
    group = torch.arange(form.columns) // form.group_size
    implied = 0 if table is not None else 0.5 if form.bits == 1 else top // 2
    if isinstance(form, TrellisEncoding):
        scales = scales * top / 2**form.level_bits
        return form.pack(codes, scales), trellis_levels(form, codes) * scales.double()[:, group]
    levels = (codes if table is None else table[codes]).double()
    if form.zero is Zero.OFFSET:
        return form.pack(codes, scales, zeros), levels * scales.double()[:, group] - zeros.double()[:, group]
    levels = levels - (implied if zeros is None else zeros.double()[:, group])
    return form.pack(codes, scales, zeros), levels * scales.double()[:, group]


def trellis_levels(form, codes):
    """Each code's level less the middle. Each parity is a sum of path bits, which a matrix picks."""
    steps = (torch.arange(form.columns) - torch.arange(form.columns)[:, None]) / form.STRIDE
    picks = (sum(steps == delay for delay in range(8) if taps >> delay & 1) for taps in form.TAPS)
    z1, z0 = (((codes % 2).float() @ each.float()).long() % 2 for each in picks)
    levels = torch.tensor(form.levels).double()
    return levels[codes // 2 * 4 + 2 * z1 + z0] - levels.mean()


def hadamard_matrix(width, block):
    matrices = []
    while width:
        size = min(block, 2 ** int(math.log2(width)))
        matrix = torch.ones(1, 1, dtype=torch.float64)
        while len(matrix) < size:
            matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64), matrix) / 2**0.5
        matrices.append(matrix)
        width -= size
    return matrices


def transformed(transform, x, operands):
    if transform.norm is Norm.LAYER:
        x = x - x.mean(-1, keepdim=True)
    if transform.norm:
        x = x / (x.square().mean(-1, keepdim=True) + transform.eps).sqrt()
    x = x * operands.gain if transform.gain else x
    x = x + operands.shift if transform.shift else x
    if transform.hadamard:
        matrices = hadamard_matrix(x.shape[-1], transform.hadamard)
        x = torch.cat([part @ h for part, h in zip(x.split(list(map(len, matrices)), -1), matrices, strict=True)], -1)
    return x[..., operands.order] if transform.permute else x


ACTIVATIONS = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"), "relu": F.relu}


@dataclass
class Layer:
    """A `LinearSpec` or a `RowSpec`, built, with random operands."""

    spec: LinearSpec | RowSpec
    scale: float = 1.0

    def __post_init__(self):
        spec, is_linear = self.spec, isinstance(self.spec, LinearSpec)
        self.target = TritonTarget(DEVICE)
        self.kernel = self.target.build([spec])[spec]
        self.transform, self.width = (spec.prologue, spec.weight.columns) if is_linear else (spec.transform, spec.width)
        self.weight, self.dense = random_weight(spec.weight, self.scale) if is_linear else (None, None)
        self.packed = self.target.pack(self.weight) if is_linear else ()
        self.vectors = Operands(
            bias=torch.randn(spec.weight.rows) if is_linear and spec.bias else None,
            gain=torch.randn(self.width) if self.transform.gain else None,
            shift=torch.randn(self.width) if self.transform.shift else None,
            order=torch.randperm(self.width).int() if self.transform.permute else None,
        )

    def input(self, *leading):
        return (torch.randn(*leading, self.width) + 0.3).to(self.spec.dtype)

    def operands(self, residual=None):
        others = self.vectors._replace(residual=residual)[1:]
        return Operands(self.packed, *(None if tensor is None else tensor.to(DEVICE) for tensor in others))

    def expected(self, x, residual):
        """The result, and for each element the size of the terms that were summed for it."""
        spec, y = self.spec, transformed(self.transform, x.double(), self.vectors)
        if isinstance(spec, RowSpec):
            return y, y.square().mean(-1, keepdim=True).sqrt().expand_as(y)
        y, size = y @ self.dense.T, (y.square() @ self.dense.square().T).sqrt()
        y = y + self.vectors.bias if spec.bias else y
        if spec.gated:
            (gate, up), sizes = y.chunk(2, -1), size.chunk(2, -1)
            y, size = ACTIVATIONS[spec.activation.value](gate) * up, sizes[0] * up.abs() + sizes[1] * gate.abs()
        elif spec.activation:
            y = ACTIVATIONS[spec.activation.value](y)
        return (y if residual is None else y + residual), size

    def check(self, x, run=None):
        """Each element must be within the roundings of its own terms."""
        has_residual = isinstance(self.spec, LinearSpec) and self.spec.residual
        residual = torch.randn(*x.shape[:-1], self.spec.outputs).to(x.dtype) if has_residual else None
        actual = (run or self.kernel)(x.to(DEVICE), self.operands(residual))
        expected, size = self.expected(x, residual)
        assert self.kernel.name == "triton"
        assert (actual.shape, actual.dtype, actual.is_contiguous()) == (expected.shape, self.spec.dtype, True)
        eps = max(torch.finfo(self.spec.dtype).eps, 1e-5)
        excess = (actual.cpu().double() - expected).abs() / (eps * (expected.abs() + 3 * size) + 1e-7)
        assert (excess <= 1).all(), f"{self.spec} at {tuple(x.shape)}: {excess.max():.3g} times the allowed error"
        return actual
