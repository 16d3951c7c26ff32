from dataclasses import replace

import pytest
import torch
from graphs import Function, batches_for, canonical, family
from models import language_model, tokens
from torch import nn

import qcompile
from qcompile.algorithms.gptq import ActOrder
from qcompile.calibration.batch import Batch
from qcompile.calibration.split import split
from qcompile.passes.recipe import Context, Method, Rotation
from qcompile.pipeline.auto import decide
from qcompile.pipeline.options import Options
from qcompile.scheme import Scheme

AUTO = Options(Scheme(3, 16))


def choices(program):
    return {choice.step: choice for choice in program.report.choices}


def test_every_step_is_measured_or_has_a_reason():
    _, program = family("llama", vocab_size=4000)
    recipe = decide(program, AUTO, Context(batches_for(program, 3)))
    made = choices(program)
    assert made.pop("drift correction").taken
    assert list(made) == ["scaling", "online", "R4", "R2", "R1", "gptq", "group act-order"]
    assert not made["R1"].taken and "MB" in made.pop("R1").why  # it would untie a table that is most of the model
    if made["online"].taken or made["R4"].taken:
        assert "adds launches" in made.pop("group act-order").why
    assert all(0 < choice.error_with != choice.error_without > 0 for choice in made.values())
    assert all(x.error_with < x.error_without * (1.2 if x.step == "scaling" else 1) for x in made.values() if x.taken)
    assert {x.value for x in recipe.rotations} == {name for name in ("online", "R4", "R2") if made[name].taken}
    assert recipe.scale == made["scaling"].taken and (recipe.method is Method.GPTQ) == made["gptq"].taken


def test_a_rotation_is_taken_where_it_helps_and_dropped_where_it_hurts():
    def decided(weight):
        model = Function(lambda m, x: m.a(x), a=nn.Linear(64, 64, bias=False))
        model.a.weight.data = weight
        program = canonical(model, torch.randn(2, 64))
        options = Options(Scheme(3, 64), method=Method.RTN, act_order=ActOrder.NONE)
        return decide(program, options, Context([Batch([torch.randn(300, 64)])])).rotations, choices(program)

    rotations, made = decided(torch.randn(64, 64) + 6 * torch.eye(64))  # an outlier in every group
    assert rotations == {Rotation.ONLINE} and made["R2"].why == "it has no place in this graph"
    rotations, made = decided(torch.randint(8, (64, 64)) - 4.0)  # already on a grid
    assert not rotations and made["online"].error_with > made["online"].error_without


@pytest.mark.parametrize(("gain", "kept"), [(1.15, True), (1.3, False)])
def test_scaling_is_dropped_only_for_more_than_chance(gain, kept, monkeypatch):
    monkeypatch.setattr("qcompile.pipeline.auto._Search._measured", lambda _, x: gain if x.recipe.scale else 1.0)
    compiled = qcompile.compile(language_model(), calibration=tokens(6, 16), rotate=(), kernels="reference")
    assert (compiled.report.scaled_spaces > 0) == kept == compiled.report.choices[0].taken


@pytest.mark.parametrize(("rotate", "is_taken"), [(("online",), False), ((), True)])
def test_act_order_is_not_tried_where_it_would_add_launches(monkeypatch, rotate, is_taken):
    def error(_, candidate):
        return 0.5 ** ((candidate.recipe.act_order is ActOrder.GROUP) + (candidate.recipe.method is Method.GPTQ))

    monkeypatch.setattr("qcompile.pipeline.auto._Search._measured", error)
    model, samples = nn.Sequential(nn.Linear(64, 16)), [(torch.randn(80, 64),) for _ in range(3)]
    q = qcompile.compile(model, Scheme(4, 16), calibration=samples, rotate=rotate, kernels="reference")
    assert {x.step: x.taken for x in q.report.choices}["group act-order"] == is_taken
    assert any(q.report.permutations.values()) == is_taken


def test_with_no_data_nothing_is_rotated():
    _, program = family("llama")
    assert not decide(program, AUTO, Context()).rotations
    assert all("no calibration data" in choice.why for choice in program.report.choices)


def test_what_the_caller_fixed_is_not_reopened():
    _, program = family("nameless")
    fixed = replace(AUTO, method=Method.RTN, act_order=ActOrder.NONE, rotations=frozenset({Rotation.R1}))
    context = Context(batches_for(program, 1))
    assert replace(decide(program, fixed, context), context=context) == fixed.recipe(context)
    assert not program.report.choices


def test_held_out_rows_are_not_fitted_on():
    _, program = family("llama")
    fitted, held = split(batches_for(program, 3), program.signature)
    rows = [{tuple(row.tolist()) for batch in part for row in batch.inputs[0]} for part in (fitted, held)]
    assert (len(rows[0]), len(rows[1])) == (8, 4) and not rows[0] & rows[1]
    assert split([Batch([x[:1] for x in fitted[0].inputs])], program.signature) is None
