"""A sample of the kernel tests, on ARM's instruction sets under QEMU. `QCOMPILE_EMULATE` runs all the others."""

import functools

import pytest
import torch
from cpu import test_encodings, test_guard, test_kernels, test_trellis
from cpu.emulated import IS_INSTALLED, MODELS, emulated
from cpu.test_session import run, step_of
from models import language_model, relative_error, tokens

from qcompile import Scheme
from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.spec import LinearSpec, Norm, RowTransform
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.ops import Activation
from qcompile.runtime.cpu import CppTarget, NativeSession, check
from qcompile.runtime.torch_session import TorchSession

pytestmark = pytest.mark.skipif(not IS_INSTALLED, reason="needs qemu-user and g++-aarch64-linux-gnu")

F32 = torch.float32
ROWS = (1, 2, 4, 19)  # each loop on packed codes, and then whole strips and half of one
FORMS = [IntEncoding(40, 300, 4, 64), IntEncoding(40, 130, 8, 40, Zero.OFFSET)]


@pytest.fixture
def arm(request):
    """A target on the emulated processor: by default the one with dotprod, whose dot instruction is signed."""
    with emulated(getattr(request, "param", Isa.NEON_DOTPROD)):
        yield CppTarget()


@pytest.mark.parametrize("arm", MODELS, ids=lambda isa: isa.label, indirect=True)
@pytest.mark.parametrize("form", FORMS, ids=["4", "8"])
def test_integer_products_are_exact_and_the_same_in_any_batch(arm, form):
    kernel, values, operands = test_kernels.bound(arm, LinearSpec(form, F32))
    x = test_kernels.whole_numbers(max(ROWS), form.columns)
    x[0], x[3, 7] = -127, 1e6  # the largest sums, and an outlier
    y = kernel(x, operands)
    assert ((y - x.double() @ values.T).abs() <= 1e-6 * (x.double().abs() @ values.abs().T)).all()
    assert all(torch.equal(kernel(x[:rows], operands), y[:rows]) for rows in ROWS)
    assert kernel.name.startswith("cpp neon")


def test_a_prologue_and_an_epilogue(arm):
    everything = RowTransform(Norm.LAYER, 1e-5, gain=True, shift=True, hadamard=64, permute=True)
    spec = LinearSpec(IntEncoding(96, 192, 5, 64), F32, everything, True, Activation.SILU, gated=True, residual=True)
    test_kernels.check_linears(arm, [spec], ROWS)


@pytest.mark.parametrize("name", ["fp8_odd", "iq4_xs"])
def test_published_encodings(arm, name):
    test_encodings.check_every_path(arm, name)


def test_a_trellis(arm):
    test_trellis.test_every_path_of_a_linear(arm, test_trellis.FORMS[3])


def test_experts_and_their_guard(arm):
    test_guard.test_each_expert_is_judged_by_its_own_weights(arm)


def test_the_check_on_first_use_passes(arm, monkeypatch):
    monkeypatch.setattr(Isa.NEON_DOTPROD, "is_proven", False)
    monkeypatch.setattr(check, "_isolated", lambda compare: compare())  # the emulator sees only this process's memory
    assert arm.build([spec := LinearSpec(FORMS[0], F32)])[spec].name == "cpp neon-dotprod"


def test_the_native_step_on_two_threads(arm, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    model, ids, cuts = language_model("llama", num_hidden_layers=1), tokens(1, 200), [198, 199, 200]
    step = step_of(model, Scheme(4, 16), method="rtn")
    torch.set_num_threads(1)
    alone = run(NativeSession, step, ids, cuts)
    assert relative_error(alone, run(TorchSession, step, ids, cuts)) < 0.01
    torch.set_num_threads(2)
    assert torch.equal(run(NativeSession, step, ids, cuts), alone)
