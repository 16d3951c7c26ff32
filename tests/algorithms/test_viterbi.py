import itertools

import pytest
import torch
from models import relative_error

from qcompile.algorithms.gptq import ActOrder, gptq
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn
from qcompile.algorithms.search import Block, Search
from qcompile.ir.encodings import IntEncoding, TableEncoding, TrellisEncoding
from qcompile.ir.encodings.levels import E2M1, E4M3, IQ4

SEARCHES = pytest.mark.parametrize("search", [lambda: Search.on(torch.device("cpu")), Search], ids=["native", "torch"])


def trellis(bits, group_size=None):
    return Grid(bits, group_size, True, trellis=True)


def cost(block, values):
    """In float64, for quantized `values [..., g, N]`."""
    errors = block.target.double() - values.double()
    feedback = block.feedback.double().tril(-1) + torch.eye(len(block.target))
    return ((feedback @ errors).square() * block.costs[:, None]).sum(-2)


@SEARCHES
def test_with_no_feedback_the_path_is_the_best_of_all_codes(search):
    length, rows = 6, 19
    every = torch.tensor(list(itertools.product(range(4), repeat=length)), dtype=torch.uint8)
    encoding = TrellisEncoding(len(every), length * TrellisEncoding.STRIDE, 2, length * TrellisEncoding.STRIDE)
    spread = every.repeat_interleave(encoding.STRIDE, 1)
    levels = encoding.pack(spread, torch.ones(len(every), 1)).dequantize()[:, :: encoding.STRIDE]
    block = Block(torch.randn(length, rows), torch.zeros(length, length), torch.rand(length) + 0.1)
    scales = (torch.rand(length, rows) + 0.5) / encoding.spread

    codes, found = search().best_path(block, scales, encoding, torch.zeros(rows, dtype=torch.int32))
    torch.testing.assert_close(cost(block, found * scales), cost(block, levels[..., None] * scales).amin(0))
    numbers = (codes.long() * 4 ** torch.arange(length - 1, -1, -1)[:, None]).sum(0)
    assert torch.equal(levels[numbers].T, found)


@pytest.mark.parametrize(("length", "rows"), [(1, 1), (37, 21), (128, 150)])
def test_the_native_searches_are_those_of_plain_torch(length, rows):
    native, plain = Search.on(torch.device("cpu")), Search()
    assert native.library
    block = Block(torch.randn(length, rows), torch.randn(length, length) / length**0.5 / 2, torch.rand(length) + 0.1)
    tables = [TableEncoding(1, 1, bits, 1, levels=levels) for bits, levels in ((4, IQ4), (4, E2M1), (8, E4M3))]
    for shape, code in itertools.product([(6, 1, rows), (1, length, rows)], [IntEncoding(1, 1, 4, 1), *tables]):
        is_table, top = code in tables, code.level(torch.arange(16)).abs().max()
        grids = (torch.rand(shape) * 3 + 4) / top, torch.randint(6, 10, shape).float() * (not is_table), code
        (codes, winners), (expected, _) = (x.nearest_levels(block, *grids) for x in (native, plain))
        assert (codes == expected).all(0).float().mean() > 0.97 and winners.max() < shape[0]
    for bits in TrellisEncoding.BITS:
        encoding, states = TrellisEncoding(1, 8, bits, 8), torch.randint(8, (rows,), dtype=torch.int32).repeat(2, 1)
        scales = (torch.rand(length, rows) + 0.5) / encoding.spread
        ours, theirs = (
            x.best_path(block, scales, encoding, y)[0] for x, y in zip((native, plain), states, strict=True)
        )
        assert ((ours == theirs).all(0) & (states[0] == states[1])).float().mean() > 0.97


@pytest.mark.parametrize("bits", TrellisEncoding.BITS)
def test_on_a_gaussian_the_error_is_near_shannon_s_limit(bits):
    weight = torch.randn(32, 1100)
    assert 1 < (rtn(weight, trellis(bits)).dequantize() - weight).square().mean() * 4**bits < 1.8


@pytest.mark.parametrize("act_order", [ActOrder.STATIC, ActOrder.GROUP])
@pytest.mark.parametrize(("bits", "group_size", "columns"), [(2, 32, 64), (2, 64, 256), (3, 100, 403), (5, None, 900)])
def test_inside_gptq_it_beats_integers_and_its_own_plain_search(bits, group_size, columns, act_order):
    weight, mixing = torch.randn(40, columns), torch.randn(columns, columns) * torch.logspace(0, -1.5, columns)[:, None]
    ints = Grid(bits, group_size, False, integer_zeros=True)

    def error(grid):
        solution = gptq(weight, mixing.T @ mixing, grid, act_order, clip=True)
        order = slice(None) if solution.order is None else solution.order.argsort()
        return relative_error(solution.weight.dequantize()[:, order] @ mixing.T, weight @ mixing.T)

    plain = relative_error(rtn(weight, trellis(bits, group_size)).dequantize() @ mixing.T, weight @ mixing.T)
    assert error(trellis(bits, group_size)) < min(error(ints), 0.8 * plain)


@pytest.mark.parametrize("columns", [1, 7, 70])
@pytest.mark.parametrize("size", [1e-30, 1e-5, 1e25])
def test_weights_of_any_size_with_dead_rows_and_spikes_are_kept(size, columns):
    weight = torch.randn(20, columns) * size
    weight[3], weight[5, 0] = 0, 100 * size
    found = rtn(weight, trellis(4, 64)).dequantize().double()
    assert found[3].abs().max() < 0.01 * size
    assert ((found - weight).norm(dim=1) < 0.4 * weight.double().norm(dim=1) + 0.01 * size).all()


def test_without_a_compiler_plain_torch_solves_and_the_reason_is_known(monkeypatch):
    weight = torch.randn(8, 64)
    expected = rtn(weight, trellis(3)).dequantize()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "no-such-compiler" in Search.obstacle(weight.device)
    assert relative_error(rtn(weight, trellis(3)).dequantize(), weight) < 1.01 * relative_error(expected, weight)
