import pytest
import torch
from graphs import Function, batches_for, canonical, error_against, family, ops_of
from models import FAMILIES, Nameless, randomize, tokens
from torch import nn

from qcompile.calibration.statistics import outlier_ratio
from qcompile.calibration.walk import input_moments
from qcompile.errors import QCompileError
from qcompile.ir.interpreter import run
from qcompile.ir.nodes import args_of, layer_name, map_operand, weight_of
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import constant_of, is_constant
from qcompile.passes.order import FLOAT_PASSES, Example, run_checked, run_passes
from qcompile.passes.recipe import Context, Recipe, Rotation
from qcompile.passes.rotate_residual import rotate_residual

EVERY = frozenset(Rotation) - {Rotation.R3}
POST_NORM = ("gemma2", "gemma3_text", "olmo2")
ALL = [*FAMILIES, "nameless"]


def rotated(program, rotations=EVERY, **settings):
    run_passes(program, Recipe(None, rotations=frozenset(rotations), **settings), FLOAT_PASSES)
    return program


@pytest.mark.parametrize("name", ALL)
def test_every_rotation_and_scaling_keep_the_function(name):
    model, program = family(name)
    rotated(program, scale=True, context=Context(batches_for(program)))
    blocked = name in POST_NORM
    assert program.report.rotations == {"R1": 1 - blocked, "R2": 2, "R3": 0, "R4": 2, "online": 4 * blocked}
    assert program.report.scaled_spaces == {"olmo2": 4, "gpt2": 6, "gpt_neox": 6}.get(name, 8)
    assert error_against(model, program) < 1e-5


@pytest.mark.parametrize("rotation", sorted(EVERY, key=str))
def test_each_rotation_can_be_had_alone(rotation):
    model, program = family("llama")
    counts = rotated(program, [rotation]).report.rotations
    assert {name: count for name, count in counts.items() if count} == {
        rotation.value: {"R1": 1, "online": 4}.get(rotation.value, 2)
    }
    assert error_against(model, program) < 1e-5


@pytest.mark.parametrize("name", ALL)
def test_rotations_shrink_outliers(name):
    _, program = family(name)
    for layer in program.find(aten.embedding.default):
        map_operand(layer, 0, lambda table: table * (1 + 30 * (torch.arange(table.shape[1]) == 3)))
    for layer in program.find(aten.linear.default):  # and in every width and head that a linear writes
        map_operand(layer, 1, lambda weight: weight * (1 + 30 * (torch.arange(len(weight)) % 48 == 9))[:, None])

    def ratios(program):
        moments = input_moments(program, batches_for(program, 1))
        return {layer_name(linear): outlier_ratio(found) for linear, found in list(moments.items())[:-1]}

    before, after = ratios(program), ratios(rotated(program))
    assert max(before.values()) > 6
    assert all(after[layer] < 0.6 * ratio for layer, ratio in before.items() if ratio > 4), (before, after)


@pytest.mark.parametrize("name", POST_NORM)
def test_a_norm_after_the_sublayer_is_named_where_it_blocks_r1(name):
    (skip,) = rotated(family(name)[1], [Rotation.R1]).report.skipped
    assert skip.what.startswith("R1") and "post_attention_layernorm" in skip.why


def test_r1_reports_the_tie_that_it_costs_and_online_keeps_it():
    def tables(program):
        return {constant_of(weight_of(node)) for node in program.find(aten.embedding.default, aten.linear.default)}

    kept, untied = (rotated(family("llama")[1], [rotation], scale=True) for rotation in (Rotation.ONLINE, Rotation.R1))
    assert len(tables(untied)) == len(tables(kept)) + 1
    assert ["tie" in skip.what for skip in untied.report.skipped] == [True]


def test_r1_alone_waits_for_the_gains_to_be_folded():
    model, program = family("llama")
    rotate_residual(program, Recipe(rotations=EVERY))
    assert "still has its gain" in program.report.skipped[0].why
    assert error_against(model, program) < 1e-5


def test_biases_on_values_and_a_head_of_width_80():
    model, program = family(
        "llama", head_dim=80, attention_bias=True, mlp_bias=True, hidden_size=56, intermediate_size=342
    )
    assert list(rotated(program).report.rotations.values()) == [1, 2, 0, 2, 0]
    assert error_against(model, program) < 1e-5


def test_the_callers_weights_are_not_written_to():
    model = randomize(Nameless(layers=1))
    before = {name: value.clone() for name, value in model.state_dict().items()}
    program = canonical(model, tokens())
    run(rotated(program, scale=True), [tokens()])
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())


def test_a_plain_network_rotates_online_and_says_what_it_lacks():
    model = Function(lambda m, x: m.b(m.a(x).tanh()), a=nn.Linear(12, 38), b=nn.Linear(38, 3))
    program = rotated(canonical(model, torch.randn(2, 12)))
    assert ops_of(program)["hadamard"] == 2
    assert [skip.what for skip in program.report.skipped] == ["R1", "R2"]
    assert error_against(model, program, torch.randn(5, 12)) < 1e-5


def test_a_pass_that_changes_the_function_is_named():
    def forgets_a_gain(program, recipe):
        norm = next(node for node in program.find(qc.norm.default) if is_constant(args_of(node)[1]))
        norm.update_arg(1, None)

    _, program = family("nameless")
    example = Example([tokens()], run(program, [tokens()]))
    with pytest.raises(QCompileError, match="The pass forgets_a_gain changed"):
        run_checked(program, Recipe(), (*FLOAT_PASSES, forgets_a_gain, lambda *_: None), example)


def test_a_pass_that_breaks_the_graph_is_named():
    def swaps_weights(program, recipe):
        first, *_, last = program.find(aten.linear.default)
        last.update_arg(1, first.args[1])

    with pytest.raises(QCompileError, match="malformed after swaps_weights"):
        run_passes(family("nameless")[1], Recipe(), [swaps_weights])
