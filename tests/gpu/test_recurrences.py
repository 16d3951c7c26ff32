"""The kernels of the causal convolution and of the scan, against float64."""

import pytest
import torch
import torch.nn.functional as F
from gpu.cases import DEVICE

from qcompile.codegen.triton.platform import PLATFORMS
from qcompile.codegen.triton.recurrence import ConvSpec, Operand, ScanSpec, recurrence_source
from qcompile.errors import KernelBuildError
from qcompile.ir.ops import Activation
from qcompile.runtime.gpu import recurrence
from qcompile.runtime.gpu.launch import platform_of
from qcompile.runtime.gpu.pages import PagedCache
from qcompile.runtime.gpu.resources import measure

F16, F32 = torch.float16, torch.float32


def conv_spec(channels, taps, has_bias=True, activation=None, dtype=F32):
    bias = Operand((channels,), dtype) if has_bias else None
    return ConvSpec(Operand((channels,), dtype), Operand((channels, taps), dtype), bias, activation)


def scan_spec(heads, groups, keys, values, steps, rates=None, has_beta=False, dtype=F32):
    shapes = [(groups, keys), (groups, keys), (heads, values), (heads, *steps), rates and (heads, *rates)]
    return ScanSpec(*(shape and Operand(shape, dtype) for shape in [*shapes, (heads,) if has_beta else None]))


def in_pieces(spec, inputs, cuts):
    """The state starts as NaN, in the middle of a page."""
    cache, outputs = PagedCache(2, cuts[-1], spec.state_bytes + 32, DEVICE, is_recurrent=True), []
    page = cache.pages.fill_(255)
    for start, end in zip([0, *cuts], cuts, strict=False):
        cache.start_at(start)
        new = [inputs[x].to(DEVICE) if x in inputs else None for x in spec.names]
        new = [
            y[:, start:end] if x in spec.streams and x in inputs else y for x, y in zip(spec.names, new, strict=True)
        ]
        outputs.append(recurrence.recur(spec, platform_of(DEVICE), cache.sequences, 16, new).cpu())
    assert (page[..., :16] == 255).all() and (page[..., -16:] == 255).all()
    return torch.cat(outputs, 1).double()


def random_inputs(spec, length):
    leading = dict.fromkeys(spec.streams, (2, length))
    return {name: torch.randn(*leading.get(name, ()), *x.shape).to(x.dtype) for name, x in spec.operands.items()}


@pytest.mark.parametrize(
    ("spec", "cuts"),
    [
        (conv_spec(130, 4, activation=Activation.SILU, dtype=F16), [1, 3, 20, 21]),
        (conv_spec(5, 18, has_bias=False), [2, 21]),
        (conv_spec(3, 1), [2, 3]),
    ],
)
def test_a_convolution_in_pieces_matches_float64(spec, cuts):
    inputs = random_inputs(spec, cuts[-1])
    x, weight = (inputs[name].double() for name in ("x", "weight"))
    expected = F.conv1d(F.pad(x.mT, (weight.shape[1] - 1, 0)), weight[:, None], groups=len(weight)).mT
    expected = expected + inputs.get("bias", 0)
    expected, room = F.silu(expected) if spec.activation else expected, 1e-3 if spec.x.dtype == F16 else 1e-5
    torch.testing.assert_close(in_pieces(spec, inputs, cuts), expected, rtol=room, atol=room)


@pytest.mark.parametrize(
    "spec",
    [
        pytest.param(scan_spec(1, 1, 6, 40, (1, 40), (6, 40)), id="mamba"),
        pytest.param(scan_spec(4, 2, 8, 3, (1, 1), (1, 1), dtype=F16), id="mamba2"),
        pytest.param(scan_spec(2, 1, 5, 4, (1, 1), has_beta=True), id="delta rule"),
        pytest.param(scan_spec(2, 2, 5, 1, (5, 1), has_beta=True), id="a decay for each channel"),
    ],
)
def test_a_scan_in_pieces_matches_float64(spec):
    inputs, heads = random_inputs(spec, 6), spec.v.shape[0]
    inputs["steps"], inputs["k"] = -inputs["steps"].abs() / 2, inputs["k"] / 3
    inputs |= {name: inputs[name].sigmoid() for name in ("rates", "beta") if name in inputs}
    q, k = (inputs[name].double().repeat_interleave(heads // spec.k.shape[0], 2) for name in "qk")
    state, expected = torch.zeros(2, heads, spec.k.shape[1], spec.v.shape[1]).double(), []
    for t, v in enumerate(inputs["v"].double().unbind(1)):
        state = state * (inputs["steps"][:, t].double() * inputs.get("rates", 1)).exp()
        if spec.beta:
            v = inputs["beta"][:, t, :, None] * (v - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + torch.einsum("bhk,bhv->bhkv", k[:, t], v)
        expected.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    room = 1e-3 if spec.v.dtype == F16 else 1e-5
    torch.testing.assert_close(in_pieces(spec, inputs, [1, 5, 6]), torch.stack(expected, 1), rtol=room, atol=room)


@pytest.mark.parametrize("spec", [conv_spec(8, 4), scan_spec(1, 1, 4, 4, (1, 1), (1, 1), has_beta=True)])
def test_the_first_use_check_sees_a_state_that_is_lost(spec, monkeypatch):
    recurrence.check.__wrapped__(spec, platform_of(DEVICE), DEVICE)
    monkeypatch.setattr(PagedCache, "start_at", lambda *_: None)
    with pytest.raises(KernelBuildError, match="disagrees with the oracle"):
        recurrence.check.__wrapped__(spec, platform_of(DEVICE), DEVICE)


def test_the_kernels_keep_their_states_in_registers():
    specs = conv_spec(8192, 4, False, Activation.SILU, torch.bfloat16), scan_spec(32, 16, 128, 128, (1, 1), None, True)
    built = measure([recurrence_source(spec, PLATFORMS["sm_90"]) for spec in specs], PLATFORMS["sm_90"])
    assert not any(kernel.spill_bytes for kernel in built) and built[1].widest_load == 16
