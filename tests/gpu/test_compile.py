"""Builds for real GPUs, which need none. What the machine code shows is all that is known here of its speed."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from gpu.simulated import TARGETS
from weights import with_table

from qcompile.codegen.spec import EmbeddingSpec, FloatFormat, LinearSpec, Norm, RowSpec, RowTransform
from qcompile.codegen.triton.configs import Config, Regime, choose, fits
from qcompile.codegen.triton.plan import plan
from qcompile.codegen.triton.platform import PLATFORMS
from qcompile.codegen.triton.stage import sources_of
from qcompile.errors import QCompileError
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.ops import Activation
from qcompile.runtime.gpu import kernel_resources, resources
from qcompile.runtime.gpu.resources import measure

BF16, F32, CALIBRATED = torch.bfloat16, torch.float32, RowTransform(Norm.RMS, 1e-5, gain=True, hadamard=64)
DECODING = [Regime.GEMV1, Regime.GEMV4, Regime.SPLITK16]
# The default scheme on Llama-2-7B, with the rotations of a calibrated run.
GATE_AND_UP = LinearSpec(IntEncoding(22016, 4096, 4, 64), BF16, CALIBRATED, activation=Activation.SILU, gated=True)
DOWN = LinearSpec(IntEncoding(4096, 11008, 4, 64), BF16, RowTransform(hadamard=64), residual=True)
HEAD = LinearSpec(IntEncoding(32000, 4096, 8, 64), BF16, CALIBRATED)
# A build takes over a second. These GPUs take sm_80's tiles, and between them build each with 99 KB of shared memory.
SAMPLED = {
    "sm_86": [Regime.GEMV4, Regime.GEMM512],
    "sm_89": [Regime.GEMV1, Regime.SPLITK64],
    "sm_100": [Regime.GEMV1, Regime.SPLITK16, Regime.GEMM],
    "sm_120": [Regime.SPLITK16, Regime.GEMM],
}


def built(arch, cases):
    platform = PLATFORMS[arch]
    return measure([source for spec, regime in cases for source in sources_of(plan(spec, regime, platform))], platform)


@pytest.mark.parametrize("arch", TARGETS)
def test_the_default_scheme_fits_each_target_and_decodes_without_spills(arch):
    layers = {Regime.GEMV1: GATE_AND_UP, Regime.GEMV4: HEAD}
    regimes = SAMPLED.get(arch, list(Regime))
    kernels = built(arch, [(layers.get(regime, DOWN), regime) for regime in regimes])
    decoding = kernels[: len(set(regimes) & set(DECODING))]
    assert [kernel.name for kernel in decoding if kernel.spill_bytes] == []
    assert (0 < max(kernel.tensor_memory for kernel in kernels) <= 512) == (arch == "sm_100")
    for kernel in kernels:
        assert kernel.shared_bytes <= 1024 * TARGETS[arch][0] and kernel.registers, kernel
        if kernel.name.startswith(("gem", "splitk")):
            assert kernel.widest_load == 16 and kernel.tensor_cores == (arch != "sm_75"), kernel
            assert not kernel.loop_blocking_loads or arch in ("sm_75", "sm_100", "gfx942"), kernel


def test_groups_of_64_and_three_bits_cost_about_as_much_as_groups_of_128():
    """A thread takes 128 weights a step. Through shared memory they would take over 4 instructions each."""
    forms = [IntEncoding(8192, 8192, bits, group) for bits, group in ((4, 128), (4, 64), (2, 64), (3, 64))]
    kernels = built("sm_90", [(LinearSpec(form, BF16), Regime.GEMV1) for form in forms])
    wide, default, two, three = (kernel.loop_instructions for kernel in kernels)
    assert 128 < wide < 2.4 * 128 and max(default, two) < 1.1 * wide and three < 1.25 * wide


@pytest.mark.parametrize(("arch", "regime"), [("sm_80", Regime.GEMV4), ("sm_90", Regime.SPLITK16)])
def test_float32_decodes_without_spills(arch, regime):
    (kernel,) = built(arch, [(replace(DOWN, dtype=F32), regime)])
    assert kernel.spill_bytes == 0


def test_weights_are_prefetched_before_the_wait():
    (source,) = sources_of(plan(GATE_AND_UP, Regime.GEMV1, PLATFORMS["sm_90"]))
    (kernel,) = resources._cross_compile([source], PLATFORMS["sm_90"])
    before, after = Path(kernel["code"]).with_suffix(".ptx").read_text().split("griddepcontrol.wait")
    assert "prefetch.global.L2" in before and "prefetch.global" not in after
    assert not re.search(r"\b(ld|st|atom)\.global|cp\.async", before)


def test_the_other_kernels_build():
    specs = [
        replace(GATE_AND_UP, weight=IntEncoding(64, 4096, 5, 32)),
        LinearSpec(FloatFormat(512, 200, BF16), BF16, CALIBRATED, experts=4),
        LinearSpec(IntEncoding(60, 192, 7, 38, Zero.FLOAT), torch.float16, bias=True, activation=Activation.GELU),
        LinearSpec(with_table(7, 12, 4, 12, Zero.IMPLIED, torch.float32), torch.float32),
        EmbeddingSpec(HEAD.weight, BF16),
        RowSpec(576, BF16, RowTransform(Norm.LAYER, 1e-5, True, True, 512, True)),
    ]
    assert [kernel.spill_bytes for kernel in built("sm_90", [(spec, Regime.SPLITK16) for spec in specs])] == [0] * 8


def test_spills_and_blocking_loads_are_seen():
    spec, platform = LinearSpec(IntEncoding(256, 4096, 4, 128), BF16), PLATFORMS["sm_80"]
    (stage,) = plan(spec, Regime.GEMM, platform, Config(rows=128, outputs=64, warps=1, stages=1))
    (kernel,) = measure([stage.source], platform)
    assert kernel.spill_bytes > 0 and kernel.loop_blocking_loads > 0


@pytest.mark.parametrize("arch", TARGETS)
def test_every_format_gets_a_tile_that_fits(arch):
    platform = PLATFORMS[arch]
    for bits in range(1, 9):
        for group in (1, 8, 16, 38, 128):
            for dtype in (BF16, torch.float32):
                spec = LinearSpec(IntEncoding(4096, 4096, bits, group), dtype)
                assert all(fits(spec, choose(spec, regime, platform), platform) for regime in Regime), spec


def test_an_unknown_architecture():
    with pytest.raises(QCompileError, match=r"'sm_9' is not a known GPU architecture.*sm_90"):
        kernel_resources([DOWN], "sm_9")
