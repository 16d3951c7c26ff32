import pytest
import torch
import torch.nn.functional as F
from graphs import Function, batches_for, canonical, error_against, family, inputs_for, ops_of
from models import FAMILIES, relative_error, tokens
from torch import nn

from qcompile.algorithms.gptq import ActOrder
from qcompile.codegen.spec import LinearSpec, Norm
from qcompile.ir.encodings import TableEncoding, Zero
from qcompile.ir.interpreter import Placement, run
from qcompile.ir.layers import QuantizedLayer, install
from qcompile.ir.nodes import layers_of
from qcompile.ir.program import Constant
from qcompile.passes.lower import launch
from qcompile.passes.order import FLOAT_PASSES, QUANTIZING_PASSES, run_passes
from qcompile.passes.quantize_linears import quantize_linears
from qcompile.passes.recipe import Context, Method, Recipe, Rotation
from qcompile.passes.reorder_channels import reorder_channels
from qcompile.runtime.bind import lowered
from qcompile.scheme import Scheme


def group_recipe(program, *rotations):
    batches = batches_for(program, 1)
    return Recipe(
        Scheme(4, 16),
        method=Method.GPTQ,
        act_order=ActOrder.GROUP,
        context=Context(batches),
        rotations=frozenset(rotations),
    )


def logits(program):
    return run(program, inputs_for(program, tokens()))[0]


def specs(program):
    return [node.args[0] for node in program.find(launch)]


@pytest.mark.parametrize(
    ("name", "rotations", "folded"),
    [("llama", (), 2), ("llama", (Rotation.R4,), 0), ("phi3", (), 2), ("gpt2", (), 2), ("nameless", (), 2)],
)
def test_a_permutation_is_folded_or_fused_and_changes_nothing(name, rotations, folded):
    _, program = family(name)
    recipe = group_recipe(program, *rotations)
    run_passes(program, recipe, (*FLOAT_PASSES, quantize_linears))
    before = logits(program)
    assert ops_of(program)["permute_channels"] == 8
    run_passes(program, recipe, [reorder_channels])
    assert program.report.permutations == {"folded": folded, "fused": 8 - folded, "standalone": 0}
    assert ops_of(program)["permute_channels"] == 0
    assert relative_error(logits(program), before) < 1e-5


@pytest.mark.parametrize("name", [*FAMILIES, "nameless"])
def test_fusion_keeps_the_function(name):
    _, program = family(name)
    run_passes(
        program, Recipe(rotations=frozenset({Rotation.R4, Rotation.ONLINE})), (*FLOAT_PASSES, *QUANTIZING_PASSES)
    )
    fused = lowered(program, Placement())
    assert not {"linear", "norm", "hadamard", "activation"} & set(ops_of(fused))
    assert sum(isinstance(spec, LinearSpec) for spec in specs(fused)) == 9
    assert relative_error(logits(fused), logits(program)) < 1e-5


def test_a_llama_layer_is_four_kernels_and_attention():
    _, program = family("llama")
    run_passes(program, group_recipe(program, Rotation.R4, Rotation.ONLINE), (*FLOAT_PASSES, *QUANTIZING_PASSES))
    fused = lowered(program, Placement())
    _, qkv, out, gate_up, down, *_ = specs(fused)
    assert len(specs(fused)) == 10 and not ops_of(fused)["add"]
    assert (qkv.weight.rows, qkv.prologue.norm, qkv.prologue.hadamard, qkv.prologue.permute) == (
        128,
        Norm.RMS,
        64,
        True,
    )
    assert out.residual and gate_up.gated and down.residual and down.prologue.hadamard
    assert relative_error(logits(fused), logits(program)) < 1e-5


@pytest.mark.parametrize(
    ("function", "kernels"),
    [
        (lambda m, x: m.a(x) * F.gelu(m.b(x)), 1),  # the gate comes second, and only one has a bias
        (lambda m, x: F.silu(y := m.a(x)) * m.b(x) + y, 1),  # the gate has another reader
        (lambda m, x: m.a(x) + m.a(x.relu()) + m.b(x), 3),  # a weight with two uses
        (lambda m, x: m.a(y := m.n(x)) + y.sum(), 2),  # the norm has another reader
        (lambda m, x: (y := m.a(x)) + y, 1),
        (lambda m, x: torch.add(m.a(x), m.b(x.relu()), alpha=2), 2),
    ],
)
def test_only_what_is_safe_is_joined(function, kernels):
    model = Function(function, a=nn.Linear(8, 16), b=nn.Linear(8, 16, bias=False), n=nn.LayerNorm(8))
    fused = lowered(canonical(model, torch.randn(2, 8)), Placement())
    assert len(specs(fused)) == kernels
    assert error_against(model, fused, torch.randn(5, 8)) < 1e-5


@pytest.mark.parametrize(("second", "kernels"), [((-1.0, -0.25, 0.25, 1.0), 1), ((-1.0, 0.0, 0.5, 1.0), 2)])
def test_siblings_are_stacked_only_if_their_tables_of_levels_are_equal(second, kernels):
    model = Function(lambda m, x: m.a(x) - m.b(x), a=nn.Linear(8, 16), b=nn.Linear(8, 16))
    program, layers = canonical(model, torch.randn(2, 8)), []
    for linear, levels in ((model.a, (-1.0, -0.25, 0.25, 1.0)), (model.b, second)):
        codes, encoding = torch.randint(4, (16, 8)), TableEncoding(16, 8, 2, 8, Zero.IMPLIED, levels=levels)
        layers.append(QuantizedLayer(Constant.of(encoding.pack(codes, torch.ones(16, 1)))))
        linear.weight.data = torch.tensor(levels)[codes]
    install(program, dict(zip(layers_of(program), layers, strict=True)))
    fused = lowered(program, Placement())
    assert error_against(model, fused, torch.randn(5, 8)) < 1e-5
    assert len(specs(fused)) == kernels
