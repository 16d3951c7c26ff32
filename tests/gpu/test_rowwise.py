"""The kernels of runs of row-wise ops, against the torch code that they came from."""

import copy
import functools
import math
import operator

import numpy
import pytest
import torch
import torch.nn.functional as F
from gpu.cases import DEVICE
from graphs import Function, canonical
from models import tokens
from torch import fx

from qcompile.codegen.triton.platform import PLATFORMS
from qcompile.codegen.triton.rowwise import rowwise_kernel
from qcompile.errors import KernelBuildError
from qcompile.ir.ops import aten
from qcompile.ir.program import copy_graph
from qcompile.runtime.bind import Kernels, Machine, bind
from qcompile.runtime.gpu import rowwise
from qcompile.runtime.gpu.launch import platform_of
from qcompile.runtime.gpu.resources import measure
from qcompile.runtime.gpu.rowwise_nodes import runs, with_rowwise_kernels


def grouped_router(m, ids, x):
    scores = x.flatten(0, 1).sigmoid()
    biased = scores + m.bias
    groups = biased.view(-1, 3, 8).topk(2)[0].sum(-1)
    kept = torch.zeros_like(groups).scatter(1, groups.topk(2)[1], 1)[..., None].expand(-1, 3, 8).reshape(-1, 24)
    chosen = biased.masked_fill(~kept.bool(), -math.inf).topk(5)[1]
    weights = scores.gather(1, chosen)
    return chosen, weights / (weights.sum(-1, keepdim=True) + 1e-20) * 2.5


def clamped_gate(m, ids, x):
    both = x.unflatten(-1, (3, -1)) + m.biases[ids[..., None].expand(-1, -1, 3) - 50]
    gate, up = both[..., ::2].clamp(max=0.7), both[..., 1::2].clamp(-0.7, 0.7)
    y = (up + 1) * gate * torch.sigmoid(gate * 1.702)
    return y, (y * x[..., :3, None]).mean(2)


def gates_of_a_scan(m, ids, x):
    heads, gate, steps = (x * (ids > 20)[..., None]).split([18, 18, 3], -1)
    normed = F.rms_norm(heads.unflatten(-1, (3, 6)), [6], m.gain, 1e-2).repeat_interleave(2, 2)
    centred = F.layer_norm(gate, [18], m.shift.exp(), m.shift)
    return normed.transpose(1, 2) * 2, F.gelu(centred).tanh(), F.softplus(steps * 8 - 4).log()


def other_axes(m, ids, x):
    square = x.unflatten(-1, (3, 5)).transpose(1, 2)  # [B, 3, L, 5]
    top, where = square.max(1)
    joined = torch.cat([square.softmax(1), torch.stack([top, square.amax(1)], 1), square[:, :1, :, :].pow(3)], 1)
    return torch.where(joined > 0.3, joined, torch.minimum(joined, -joined)), where, square.argmax(-1)


CASES = {
    grouped_router: (24, {"bias": (24,)}),
    clamped_gate: (3 * 700, {"biases": (60, 700)}),
    gates_of_a_scan: (39, {"gain": (6,), "shift": (18,)}),
    other_axes: (15, {}),
}


@functools.cache
def bound(function):
    width, parts = CASES[function]
    model = Function(lambda m, ids, x: function(m, ids, x * (ids > 0)[..., None]), **parts)
    return model, bind(canonical(model, tokens(2, 3), torch.randn(2, 3, width)), Machine(DEVICE, Kernels.TRITON)).module


def fused(function):
    module = fx.GraphModule(bound(function)[1], copy_graph(bound(function)[1].graph))
    errors = with_rowwise_kernels(module, platform_of(DEVICE), DEVICE)
    module.recompile()
    return module, errors


@pytest.mark.parametrize("function", CASES)
def test_a_run_is_one_kernel_that_matches_float64(function):
    (module, errors), model, ids = fused(function), bound(function)[0], tokens(3, 2, seed=1)
    x = torch.randn(3, 2, CASES[function][0])
    calls = [node.target for node in module.graph.nodes if node.op in ("call_module", "call_function")]
    assert not errors and [call for call in calls if call not in (operator.getitem, aten.sym_size.int)] == ["rowwise_0"]
    expected = copy.deepcopy(model).double()(ids, x.double())
    for ours, theirs in zip(module(ids.to(DEVICE), x.to(DEVICE)), expected, strict=True):
        torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-4, atol=1e-5, check_dtype=False)


def test_a_router_chooses_experts_that_exist_whatever_its_scores():
    x = torch.tensor([math.nan, math.inf, -math.inf, 0.0])[None, :, None].expand(1, 4, 24)
    with numpy.errstate(all="ignore"):
        chosen, _ = fused(grouped_router)[0](tokens(1, 4).to(DEVICE), x.to(DEVICE))
    assert all(len(set(row) & set(range(24))) == 5 for row in chosen.tolist())


def test_ops_that_mix_tokens_join_no_run():
    model = Function(lambda m, ids, x: ((x * m.w + ids[..., None]).softmax(1).log() * 2).sum(0) * 3, w=(4,))
    found = list(runs(canonical(model, tokens(2, 3), torch.randn(2, 3, 4)).graph))
    assert [[node.target for node in run.nodes] for run in found] == [
        [aten.mul.Tensor, aten.add.Tensor],
        [aten.log.default, aten.mul.Tensor],
    ]


def test_the_first_use_check(monkeypatch):
    (run,), right = runs(bound(grouped_router)[1].graph), rowwise.run
    rowwise.check.__wrapped__(run.spec, platform_of(DEVICE), DEVICE)
    monkeypatch.setattr(rowwise, "run", lambda *args: [y if y.is_floating_point() else y ^ 1 for y in right(*args)])
    with pytest.raises(KernelBuildError, match="disagrees with the oracle on 3 of 3"):
        rowwise.check.__wrapped__(run.spec, platform_of(DEVICE), DEVICE)


def test_a_router_builds_for_a_gpu():
    (run,), platform = runs(bound(grouped_router)[1].graph), PLATFORMS["sm_90"]
    assert not measure([rowwise_kernel(run.spec, platform).source], platform)[0].spill_bytes
