"""What the target does when Triton is missing, cannot build, or gives wrong numbers."""

import os
import subprocess
import sys
import warnings
from dataclasses import replace

import pytest
import torch
from gpu.cases import DEVICE, Layer, random_weight
from models import relative_error

from qcompile.codegen.oracle import Operands, oracle
from qcompile.codegen.spec import EmbeddingSpec, LinearSpec, Norm, RowSpec, RowTransform
from qcompile.codegen.triton.configs import Regime
from qcompile.errors import QCompileWarning
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.ops import Activation
from qcompile.runtime.gpu import TritonTarget, launch, target
from qcompile.runtime.target import KernelBuildError

SPEC = LinearSpec(IntEncoding(16, 128, 4, 128), torch.float16, residual=True)


def checked_layer(spec):
    layer = Layer(spec)
    layer.target.checks_first_use = True
    return layer


def sabotage(monkeypatch, regime, old, new):
    plan = target.plan

    def wrong_plan(spec, wanted, platform):
        first, *rest = plan(spec, wanted, platform)
        assert old in first.source.text
        wrong = replace(first, source=replace(first.source, text=first.source.text.replace(old, new)))
        return wrong if wanted is regime else first, *rest

    monkeypatch.setattr(target, "plan", wrong_plan)


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        ("y = tl.where(tl.arange(0, total.shape[0])[:, None] == 5, total * 1.1, total)", "disagrees with the oracle"),
        ("y = total * float('nan')", "disagrees with the oracle"),
        ("y = no_such_name", "could not be built"),
    ],
)
def test_a_bad_kernel_is_replaced_with_one_warning(monkeypatch, new, cause):
    sabotage(monkeypatch, Regime.SPLITK16, "y = total", new)
    layer = checked_layer(SPEC)
    layer.check(layer.input(1))
    x, operands = layer.input(7).to(DEVICE), layer.operands(torch.ones(7, 16).half())
    with pytest.warns(QCompileWarning, match=cause) as caught:
        layer.kernel(x * 0, operands)  # an input on which a wrong factor would not show
        results = [layer.kernel(x, operands) for _ in range(2)]
    assert len(caught) == 1
    assert layer.kernel.name == "reference (the triton kernel failed)"
    assert all(torch.equal(result, oracle(SPEC, x, layer.weight.to(DEVICE), operands)) for result in results)


@pytest.mark.filterwarnings("error::qcompile.errors.QCompileWarning")
def test_good_kernels_pass_once_and_leave_the_random_state_alone(monkeypatch):
    checks, agree = [], target.require_agreement
    monkeypatch.setattr(target, "require_agreement", lambda *args: checks.append(agree(*args)))
    gated = LinearSpec(IntEncoding(32, 64, 3, 32), torch.float16, bias=True, activation=Activation.RELU, gated=True)
    for spec in (gated, RowSpec(56, torch.float16, RowTransform(Norm.RMS, 1e-5, hadamard=32))):
        layer = checked_layer(spec)
        inputs, state = [layer.input(rows) for rows in (7, 9, 70)], torch.get_rng_state()
        for x in inputs:
            layer.check(x)
        assert torch.equal(torch.get_rng_state(), state)
    table = EmbeddingSpec(SPEC.weight, torch.float16)
    operands = Operands(layer.target.pack(random_weight(table.weight)[0]))
    layer.target.build([table])[table](torch.tensor([3], device=DEVICE), operands)
    assert len(checks) == 2 + 1 + 1


def test_a_check_waits_until_a_capture_is_over(monkeypatch):
    sabotage(monkeypatch, Regime.GEMV1, "y = total", "y = -total")
    layer = checked_layer(replace(SPEC, residual=False))
    x = layer.input(1).to(DEVICE)
    with monkeypatch.context() as capture, warnings.catch_warnings(action="error", category=QCompileWarning):
        capture.setattr(target, "is_capturing", lambda x: True)
        layer.kernel(x, layer.operands())
    with pytest.warns(QCompileWarning):
        layer.kernel(x, layer.operands())


def test_an_input_is_not_rounded_unasked():
    weight = torch.randint(-127, 128, (16, 128)).index_fill(1, torch.tensor(5), 0)
    packed = IntEncoding(16, 128, 8, 128, Zero.IMPLIED).pack(weight + 128, torch.ones(16, 1))
    spec, generator = LinearSpec(packed.encoding, torch.float16), TritonTarget(DEVICE)
    for rows in (1, 7, 70):
        x = torch.randn(rows, 128).index_fill(1, torch.tensor(5), 2020).half()
        y = generator.build([spec])[spec](x.to(DEVICE), Operands(generator.pack(packed)))
        assert relative_error(y.cpu(), x.double() @ weight.double().T) < 1e-3


def test_a_damaged_source_is_written_again(monkeypatch, tmp_path):
    monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path))
    layer = Layer(SPEC)
    for _ in range(2):
        launch.load.cache_clear()
        layer.check(layer.input(1))
        (source,) = tmp_path.glob("*.py")
        source.write_text(source.read_text()[:300])
    launch.load.cache_clear()


def test_a_cpu_needs_the_interpreter_and_importing_needs_no_triton():
    code = (
        "import sys; from qcompile.runtime.gpu import TritonTarget\nprint('triton' in sys.modules)\nTritonTarget('cpu')"
    )
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.stdout == "False\n"
    assert "KernelBuildError" in done.stderr and "set TRITON_INTERPRET=1" in done.stderr


def test_without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(KernelBuildError, match="pip install triton"):
        TritonTarget(DEVICE)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="is about the interpreter")
def test_the_interpreter_refuses_bfloat16():
    with pytest.raises(KernelBuildError, match="bfloat16"):
        TritonTarget("cpu").build([replace(SPEC, dtype=torch.bfloat16)])
