import pytest
import torch
from models import relative_error

from qcompile.algorithms.awq import Reader, balanced_scales, solver_scales
from qcompile.algorithms.gptq import ActOrder, gptq
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn

GRID = Grid(4, 32, False, integer_zeros=True)


def correlated(tokens, width):
    mixing = torch.randn(width, width) * torch.logspace(0, -1.5, width)[:, None]
    return torch.randn(tokens, width) @ mixing * torch.randn(width).mul(0.7).exp()


def restored(solution):
    weight = solution.weight.dequantize()
    return weight if solution.order is None else weight[:, solution.order.argsort()]


def output_error(x, quantized, weight):
    return relative_error(x.double() @ quantized.double().T, x.double() @ weight.double().T)


def test_after_a_rotation_the_solver_s_scales_beat_those_for_rounding():
    weight, x, held_out = torch.randn(3, 2000, 64)
    weight, sizes = weight * torch.randn(64).mul(0.5).exp(), torch.randn(64).mul(0.7).exp()
    x, held_out = x * sizes, held_out * sizes
    rotation, readers = torch.linalg.qr(torch.randn(64, 64)).Q, [Reader(weight, x.square().mean(0))]

    def error(scales):
        turned = x / scales @ rotation
        solution = gptq(weight * scales @ rotation, turned.T @ turned, GRID, ActOrder.STATIC)
        return output_error(held_out, restored(solution) @ rotation.T / scales, weight)

    assert error(solver_scales(readers)) < 0.97 * min(error(balanced_scales(readers)), error(torch.ones(64)))


def test_the_codes_are_those_of_the_paper_s_recursion():
    weight, x = torch.randn(24, 80), correlated(500, 80)
    hessian = x.T @ x
    packed = gptq(weight, hessian, GRID, ActOrder.NONE).weight
    found, scales, zeros = (x.double() for x in packed.encoding.unpack(packed.tensors))

    left, codes = weight.double(), torch.empty(24, 80)
    inverse = torch.linalg.inv(hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(80))
    for j in range(80):
        scale, zero = scales[:, j // 32], zeros[:, j // 32]
        codes[:, j] = (left[:, j] / scale + zero).round().clamp(0, 15)
        left = left - torch.outer(left[:, j] - scale * (codes[:, j] - zero), inverse[j] / inverse[j, j])
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    assert torch.equal(found.float(), codes)


@pytest.mark.parametrize("act_order", ActOrder)
@pytest.mark.parametrize("grid", [GRID, Grid(3, 38, True), Grid(2, None, False), Grid(8, 8, False)], ids=str)
def test_it_beats_rounding_on_held_out_inputs_and_clipping_beats_that(act_order, grid):
    weight, (x, held_out) = torch.randn(48, 100), correlated(4000, 100).chunk(2)
    plain, clipped = (gptq(weight, x.T @ x, grid, act_order, clip=clip) for clip in (False, True))
    errors = [
        output_error(held_out, w, weight) for w in (rtn(weight, grid).dequantize(), *map(restored, (plain, clipped)))
    ]
    assert errors[1] < 0.85 * errors[0] and errors[2] < errors[1] * (1.05 if act_order is ActOrder.STATIC else 1)
    assert (plain.order is not None) == (act_order is ActOrder.GROUP) and plain.note is None


def test_act_order_helps_where_channels_differ_in_size():
    weight, x = torch.randn(64, 128), correlated(2000, 128)
    none, static, group = (output_error(x, restored(gptq(weight, x.T @ x, GRID, order)), weight) for order in ActOrder)
    assert max(static, group) < 0.95 * none


def test_static_act_order_sorts_across_groups_where_that_is_worth_more_than_fitting_their_grids():
    weight, x = torch.randn(256, 256), correlated(2000, 256)
    errors = {y: output_error(x, restored(gptq(weight, x.T @ x, GRID, y, clip=True)), weight) for y in ActOrder}
    assert errors[ActOrder.STATIC] < min(0.75 * errors[ActOrder.NONE], 1.25 * errors[ActOrder.GROUP])


def test_a_sink_is_kept_nearly_exact_at_little_cost_to_the_other_tokens():
    weight, x, sink = torch.randn(128, 256), torch.randn(2000, 256), torch.randn(1, 256)
    plain, minded = (
        restored(gptq(weight, x.T @ x / len(x), GRID, ActOrder.STATIC, clip=True, sinks=sinks))
        for sinks in (None, sink)
    )
    assert output_error(sink, minded, weight) < 0.2 * output_error(sink, plain, weight)
    assert output_error(x, minded, weight) < 1.05 * output_error(x, plain, weight)


def dead_channel(x):
    return x.index_fill(1, torch.tensor([5]), 0)


def duplicated_channel(x):
    return torch.cat([x[:, :-1], x[:, :1]], 1)


@pytest.mark.parametrize("act_order", ActOrder)
@pytest.mark.parametrize("spoil", [lambda x: x[:4], dead_channel, duplicated_channel, lambda x: x.sign() * 60000])
def test_a_singular_or_huge_hessian_is_solved(spoil, act_order):
    weight, x = torch.randn(16, 64), spoil(torch.randn(300, 64))
    solution = gptq(weight, x.T @ x, GRID, act_order, clip=True)
    assert solution.solved
    assert output_error(x, restored(solution), weight) < 0.09
    assert relative_error(restored(solution), weight) < 0.15  # channels that calibration missed keep their weights


@pytest.mark.parametrize("fill", [0.0, torch.inf, torch.nan])
def test_a_useless_hessian_falls_back_and_says_so(fill):
    weight = torch.randn(16, 64)
    solution = gptq(weight, torch.full((64, 64), fill), GRID, ActOrder.GROUP)
    assert not solution.solved and "rounded to nearest" in solution.note
    assert relative_error(restored(solution), weight) < 0.1


def test_an_indefinite_hessian_raises_the_damping_and_says_so():
    hessian = torch.eye(64)
    hessian[0, 1] = hessian[1, 0] = 1.05
    assert gptq(torch.randn(4, 64), hessian, GRID, ActOrder.NONE).note == "damping raised to 0.1"


def test_the_arguments_are_left_alone():
    weight, hessian = torch.randn(1, 64), torch.eye(64)
    before = weight.clone()
    gptq(weight, hessian, GRID, ActOrder.NONE, clip=True)
    assert torch.equal(weight, before) and torch.equal(hessian, torch.eye(64))
