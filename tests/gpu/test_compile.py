"""Builds for real GPUs, which need none. What the machine code shows is all that is known here of its speed."""

import pytest
import torch
from weights import with_table

from qcompile.codegen.spec import AttentionSpec, EmbeddingSpec, LinearSpec, Norm, RowSpec, RowTransform
from qcompile.codegen.triton.attention import DecodeSpec, decode_sources
from qcompile.codegen.triton.configs import Config, Regime, choose, fits
from qcompile.codegen.triton.plan import plan
from qcompile.codegen.triton.platform import PLATFORMS
from qcompile.errors import QCompileError
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.ops import Activation
from qcompile.runtime.gpu import kernel_resources
from qcompile.runtime.gpu.resources import measure

BF16, RMS = torch.bfloat16, RowTransform(Norm.RMS, 1e-5)
LLAMA_2_7B = [
    LinearSpec(IntEncoding(4096, 4096, 4, 128), BF16, residual=True),
    LinearSpec(IntEncoding(22016, 4096, 4, 128), BF16, RMS, activation=Activation.SILU, gated=True),
    LinearSpec(IntEncoding(4096, 11008, 4, 128), BF16, RowTransform(hadamard=256), residual=True),
]


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_llama_2_7b_builds_without_spills(arch):
    kernels = kernel_resources(LLAMA_2_7B, arch)
    assert [kernel.name for kernel in kernels if kernel.spill_bytes] == []
    assert all(0 < kernel.registers <= 255 and kernel.widest_load == 16 for kernel in kernels)
    matmuls = [kernel for kernel in kernels if kernel.name.startswith(("gem", "splitk"))]
    assert len(matmuls) == len(LLAMA_2_7B) * len(Regime)
    assert matmuls == [kernel for kernel in kernels if kernel.tensor_cores]
    for kernel in matmuls:
        assert kernel.loop_blocking_loads == 0, kernel
        assert kernel.shared_bytes <= PLATFORMS[arch].shared_bytes, kernel
        if kernel.name.startswith("gemv1"):  # 128 weights a thread; through shared memory they take over 4 each
            assert kernel.loop_instructions < 3 * 128, kernel


def test_the_other_kernels_build():
    platform, head = PLATFORMS["sm_90"], IntEncoding(32000, 4096, 8, 64)
    specs = [
        LinearSpec(head, BF16),
        LinearSpec(IntEncoding(60, 192, 7, 38, Zero.FLOAT), torch.float16, bias=True, activation=Activation.GELU),
        LinearSpec(with_table(7, 12, 4, 12, Zero.IMPLIED, torch.float32), torch.float32),
        EmbeddingSpec(head, BF16),
        RowSpec(576, BF16, RowTransform(Norm.LAYER, 1e-5, True, True, 512, True)),
    ]
    sources = [stage.source for spec in specs for stage in plan(spec, Regime.GEMV1, platform)]
    sources += decode_sources(DecodeSpec(AttentionSpec(32, 8, 128, 128, 0.1, 4096, 50.0), BF16, BF16, BF16), platform)
    kernels = measure(sources, platform)
    assert [kernel.spill_bytes for kernel in kernels] == [0] * 8
    attend = kernels[-2]
    assert attend.tensor_cores and attend.loop_instructions and not attend.loop_blocking_loads


def test_spills_and_blocking_loads_are_seen():
    spec, platform = LinearSpec(IntEncoding(256, 4096, 4, 128), BF16), PLATFORMS["sm_80"]
    (stage,) = plan(spec, Regime.GEMM, platform, Config(rows=128, outputs=64, warps=1, stages=1))
    (kernel,) = measure([stage.source], platform)
    assert kernel.spill_bytes > 0 and kernel.loop_blocking_loads > 0


@pytest.mark.parametrize("capability", [80, 86, 90, 100])
def test_every_format_gets_a_tile_that_fits(capability):
    platform = PLATFORMS[f"sm_{capability}"]
    for bits in range(1, 9):
        for group in (1, 8, 16, 38, 128):
            for dtype in (BF16, torch.float32):
                spec = LinearSpec(IntEncoding(4096, 4096, bits, group), dtype)
                assert all(fits(spec, choose(spec, regime, platform), platform) for regime in Regime), spec


def test_an_unknown_architecture():
    with pytest.raises(QCompileError, match=r"'sm_9' is not a known GPU architecture.*sm_90"):
        kernel_resources(LLAMA_2_7B, "sm_9")
