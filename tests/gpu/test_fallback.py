"""A layer that runs on plain torch can still be captured in a CUDA graph, since it copies nothing from the host."""

import pytest
import torch
from gpu.cases import random_weight
from gpu.simulated import simulated

from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import EmbeddingSpec, LinearSpec, Norm, RowSpec, RowTransform
from qcompile.ir import ops
from qcompile.ir.encodings import IntEncoding, TableEncoding, Zero
from qcompile.ir.rounding import Rounding
from qcompile.runtime.gpu import TritonTarget
from qcompile.runtime.target import OracleKernel, ReferenceTarget

TABLE = TableEncoding(16, 160, 2, 32, Zero.IMPLIED, levels=(-1.0, -0.3, 0.2, 1.0))
EVERY_STEP = RowTransform(Norm.LAYER, 1e-5, hadamard=128, rounding=Rounding.of(4, 48, 160))
SPECS = {
    "rounded rows": RowSpec(160, torch.float32, RowTransform(rounding=Rounding.of(8, None, 160))),
    "a rounded linear": LinearSpec(IntEncoding(16, 160, 3, 64), torch.float32, EVERY_STEP),
    "a table": LinearSpec(TABLE, torch.float32),
    "a lookup in a table": EmbeddingSpec(TABLE, torch.float32),
}


def replayed(function, x):
    """Capture `function` on zeros, and replay it on `x`."""
    graph, held = torch.cuda.CUDAGraph(), torch.zeros_like(x, device="cuda")
    function(held)
    with torch.cuda.graph(graph):
        result = function(held)
    held.copy_(x)
    graph.replay()
    return result.cpu()


@pytest.mark.parametrize("name", SPECS)
def test_the_oracle_is_captured_on_the_triton_layout(name):
    spec = SPECS[name]
    x = torch.tensor([3, 15]) if isinstance(spec, EmbeddingSpec) else torch.randn(2, 160)
    weight = None if isinstance(spec, RowSpec) else random_weight(spec.weight)[0]
    expected = OracleKernel(spec, ReferenceTarget())(x, Operands(ReferenceTarget().pack(weight) if weight else ()))
    with simulated():
        target = TritonTarget("cuda")
        kernel, operands = OracleKernel(spec, target), Operands(target.pack(weight) if weight else ())
        assert torch.equal(replayed(lambda x: kernel(x, operands), x), expected)


def test_rounding_the_cache_is_captured():
    x = torch.randn(2, 3, 1, 16)
    with simulated():
        assert torch.equal(replayed(lambda x: ops.round_cache(x, 4), x), ops.round_cache(x, 4))
