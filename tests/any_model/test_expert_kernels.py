"""Both generators' kernels for experts, against each expert's own linear, which other tests hold to float64."""

import itertools
from dataclasses import replace

import pytest
import torch
from gpu.cases import DEVICE, random_weight
from weights import same_weight

from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import FloatFormat, LinearSpec, RowTransform
from qcompile.codegen.triton.configs import Regime
from qcompile.codegen.triton.plan import _sort, plan
from qcompile.codegen.triton.platform import PLATFORMS
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.ops import Activation
from qcompile.ir.rounding import Rounding
from qcompile.runtime.cpu import CppTarget
from qcompile.runtime.gpu import TritonTarget
from qcompile.runtime.gpu.resources import measure
from qcompile.runtime.gpu.stages import _sorted

F32 = torch.float32
SPECS = [
    LinearSpec(IntEncoding(64, 96, 4, 32), F32, activation=Activation.SILU, gated=True, experts=5, fan=2),
    LinearSpec(IntEncoding(7, 640, 3, 38, Zero.FLOAT), F32, RowTransform(hadamard=64), experts=3),
    LinearSpec(
        IntEncoding(20, 64, 8, 64, Zero.IMPLIED),
        F32,
        RowTransform(rounding=Rounding.of(8, None, 64)),
        experts=4,
        fan=3,
    ),
]


def check(target, spec, counts, device="cpu"):
    weights = [random_weight(spec.weight)[0] for _ in range(spec.experts)]
    single = replace(spec, experts=0, fan=1)
    kernels, stored = target.build([spec, single]), target.pack_experts(weights)
    for count in counts:
        x = torch.randn(count, 1, spec.weight.columns, device=device)
        chosen = torch.randint(-1, spec.experts + 1, (count, spec.fan), device=device)
        chosen[: count // 2] = 1  # more rows than are prepared at a time, at the largest count
        actual = kernels[spec](x, Operands(stored, chosen=chosen))
        each = [kernels[single](x[:, 0], Operands(target.pack(weight))) for weight in weights]
        each = torch.stack([*each, torch.zeros_like(each[0])], 1)  # for a choice that names no expert
        expected = each[torch.arange(count)[:, None], chosen]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    restored = target.unpack_expert(spec.weight, stored, 2)
    plain = isinstance(restored, torch.Tensor)
    assert torch.equal(restored.cpu(), weights[2]) if plain else same_weight(restored, weights[2])
    return kernels[spec]


@pytest.mark.parametrize("spec", [*SPECS, LinearSpec(FloatFormat(9, 20, torch.bfloat16), F32, experts=3)])
@pytest.mark.parametrize("threads", [1, 3])
def test_cpp(spec, threads):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        check(CppTarget(), spec, (0, 1, 2, 9, 1200))
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("spec", [*SPECS, LinearSpec(FloatFormat(9, 600, torch.float16), F32, experts=3, fan=2)])
def test_triton(spec):
    target = TritonTarget(DEVICE)
    target.checks_first_use = spec is SPECS[0]
    assert check(target, spec, (1, 5, 30), DEVICE).name == "triton"


@pytest.mark.parametrize("height", [1, 4])
def test_the_sort_puts_each_choice_in_one_tile_of_its_expert(height, monkeypatch):
    monkeypatch.setattr("qcompile.codegen.triton.plan._SORTED_AT_A_TIME", 4)  # so that each loop takes several steps
    spec, chosen = SPECS[0], torch.tensor([4, 1, -1, 1, 1, 0, 1, 9, 4, 1, 1, 1, 5, 1], device=DEVICE)
    source = _sort(spec, height, TritonTarget(DEVICE).platform)
    choices, inputs, slots = (x.cpu() for x in _sorted(source, chosen, spec.experts, height))
    groups, order = chosen.cpu().masked_fill((chosen < 0).cpu(), 5).clamp(max=5).sort(stable=True)
    assert torch.equal(choices, order) and torch.equal(inputs, order // 2)
    tiled = [(row, group) for group, first, end in slots.tolist() for row in range(first, min(first + height, end))]
    assert tiled == list(enumerate(groups.tolist()))


@pytest.mark.parametrize("kind", ["cpp", "triton"])
def test_an_expert_that_is_not_chosen_is_not_read(kind):
    spec, (target, device) = SPECS[0], (CppTarget(), "cpu") if kind == "cpp" else (TritonTarget(DEVICE), DEVICE)
    weights = [random_weight(spec.weight)[0] for _ in range(spec.experts)]
    for weight in weights[::2]:
        weight.tensors["scales"].fill_(torch.nan)
    target.checks_first_use = False
    kernel, stored = target.build([spec])[spec], target.pack_experts(weights)
    for count in (1, 12):
        chosen = torch.tensor([1, 3], device=device).repeat(count, 1)
        assert kernel(torch.randn(count, 1, 96, device=device), Operands(stored, chosen=chosen)).isfinite().all()


def test_mixtral_builds_for_real_gpus():
    up = LinearSpec(IntEncoding(28672, 4096, 4, 128), torch.bfloat16, activation=Activation.SILU, gated=True)
    for capability, regimes in ((80, [Regime.GEMV1]), (90, [Regime.GEMV1, Regime.GEMM512])):
        platform, spec = PLATFORMS[f"sm_{capability}"], replace(up, experts=8, fan=2)
        stages = list(itertools.chain(*(plan(spec, regime, platform) for regime in regimes)))
        for kernel in measure([stage.source for stage in stages if stage.is_routed], platform):
            assert kernel.tensor_cores and not kernel.spill_bytes and not kernel.loop_blocking_loads, kernel
    (sort,) = measure([stages[-1].sort], platform)
    assert sort.registers and not sort.spill_bytes
