import itertools

import pytest
import torch
from models import relative_error

from qcompile.algorithms.gptq import ActOrder, gptq
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.hqq import hqq
from qcompile.algorithms.rtn import rtn
from qcompile.errors import QCompileError

METHODS = {
    "rtn": rtn,
    "clip": lambda weight, grid: rtn(weight, grid, clip=True),
    "hqq": hqq,
    "gptq": lambda weight, grid: gptq(weight, torch.eye(weight.shape[1]), grid, ActOrder.STATIC, clip=True).weight,
}
ZEROS = {
    "symmetric": {"symmetric": True},
    "integer": {"symmetric": False, "integer_zeros": True},
    "float": {"symmetric": False},
}
each_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
each_zero = pytest.mark.parametrize("zeros", ZEROS.values(), ids=ZEROS)


@each_zero
def test_rounding_misses_by_half_a_step_at_most(zeros):
    for bits, (columns, group) in itertools.product(range(2, 9), [(192, 128), (12, 64), (100, 38), (40, None), (3, 1)]):
        weight, grid = torch.randn(7, columns), Grid(bits, group, **zeros)
        packed = rtn(weight, grid)
        steps = packed.tensors["scales"].float().abs().repeat_interleave(packed.encoding.group_size, 1)[:, :columns]
        slack = 2**bits * 2**-10  # the stored scale and zero are float16
        assert ((packed.dequantize() - weight).abs() <= (0.5 + slack) * steps).all()
        assert packed.encoding == grid.encoding(7, columns)


@each_method
@each_zero
def test_one_bit_has_a_level_on_each_side_of_zero(method, zeros):
    weight = torch.randn(32, 128)
    assert 0.55 < relative_error(method(weight, Grid(1, 64, **zeros)).dequantize(), weight) < 0.64


@each_method
@each_zero
@pytest.mark.parametrize("value", [0.0, 0.37, -5.0, 1e-12, 1e-30, 3e7])
def test_constant_zero_tiny_and_huge_groups(method, zeros, value):
    weight = torch.full((4, 40), value)
    weight[:, 16:32] = 0
    packed = method(weight, Grid(4, 16, **zeros))
    assert packed.tensors["scales"].isfinite().all() and (packed.tensors["scales"] != 0).all()
    assert ((packed.dequantize() - weight).abs() <= 0.07 * abs(value) + 1e-7 * (value == 0)).all()


@each_method
def test_one_tiny_group_among_ordinary_ones_keeps_half_precision_scales(method):
    weight = torch.randn(4, 64)
    weight[0, :16] *= 1e-12
    packed = method(weight, Grid(4, 16, False))
    assert packed.tensors["scales"].dtype == torch.float16
    assert relative_error(packed.dequantize(), weight) < 0.1


@each_method
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_refused(method, bad):
    weight = torch.randn(4, 16)
    weight[2, 3] = bad
    with pytest.raises(QCompileError, match="NaN or infinity"):
        method(weight, Grid(4, 8, False))


@each_method
def test_what_an_export_format_requires_is_kept(method):
    grid = Grid(4, 32, True, scale_dtype=torch.bfloat16, positive_scales=True)
    weight = torch.randn(16, 64)
    packed = method(weight, grid)
    assert (
        packed.tensors["scales"].dtype == torch.bfloat16
        and (packed.tensors["scales"] > 0).all()
        and "zeros" not in packed.tensors
    )
    assert relative_error(packed.dequantize(), weight) < 0.11


@each_zero
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_the_clip_search_improves_every_row(zeros, bits):
    weight, grid = torch.randn(32, 256), Grid(bits, 64, **zeros)
    plain, searched = ((rtn(weight, grid, clip=clip).dequantize() - weight).norm(dim=1) for clip in (False, True))
    assert (searched <= plain).all() and searched.sum() < 0.98 * plain.sum()


def test_the_clip_search_spares_the_columns_that_matter():
    weight, grid, importance = torch.randn(64, 128), Grid(3, 64, False), torch.ones(128)
    importance[::32] = 1000
    blind, told = (rtn(weight, grid, clip=True, importance=given).dequantize() for given in (None, importance))
    assert (told - weight)[:, ::32].norm() < 0.6 * (blind - weight)[:, ::32].norm()


def test_hqq_lowers_the_norm_that_it_minimises():
    weight, grid = torch.distributions.StudentT(4.0).sample((32, 256)), Grid(3, 64, False)
    plain, moved = ((method(weight, grid).dequantize() - weight).abs().pow(0.7).sum() for method in (rtn, hqq))
    assert moved < 0.98 * plain
