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
from qcompile.errors import KernelBuildError, QCompileWarning
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.ops import Activation
from qcompile.runtime.gpu import TritonTarget, launch, stages, target

SPEC = LinearSpec(IntEncoding(16, 128, 4, 128), torch.float16, residual=True)


def checked_layer(spec):
    layer = Layer(spec)
    layer.target.checks_first_use = True
    return layer


def sabotage(monkeypatch, regime, old, new, tiles=3):
    """Edit the source of the first `tiles` tiles that are tried for `regime`."""
    plans = target.plans

    def wrong_plans(spec, wanted, platform):
        for index, (*before, last) in enumerate(plans(spec, wanted, platform)):
            assert old in last.source.text
            wrong = replace(last, source=replace(last.source, text=last.source.text.replace(old, new)))
            yield *before, wrong if wanted is regime and index < tiles else last

    monkeypatch.setattr(target, "plans", wrong_plans)


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        ("y = tl.where(tl.arange(0, total.shape[0])[:, None] == 5, total * 1.1, total)", "disagrees with the oracle"),
        ("y = total * float('nan')", "disagrees with the oracle"),
        ("y = no_such_name", "could not be built: NameError: name 'no_such_name' is not defined"),
    ],
)
def test_bad_kernels_cost_their_own_rows_and_one_warning(monkeypatch, new, cause):
    sabotage(monkeypatch, Regime.SPLITK16, "y = total", new)
    layer = checked_layer(SPEC)
    x, operands = layer.input(7).to(DEVICE), layer.operands(torch.ones(7, 16).half())
    with pytest.warns(QCompileWarning, match=cause) as caught:
        layer.kernel(x * 0, operands)  # an input on which a wrong factor would not show
        results = [layer.kernel(x, operands) for _ in range(2)]
    assert len(caught) == 1
    assert layer.kernel.name == "reference (the triton kernel failed)"
    assert all(torch.equal(result, oracle(SPEC, x, layer.weight.to(DEVICE), operands)) for result in results)

    launched, launch_stage = [], stages.launch
    monkeypatch.setattr(stages, "launch", lambda source, *rest: launched.append(source) or launch_stage(source, *rest))
    layer.kernel(x[:1], operands._replace(residual=operands.residual[:1]))
    assert launched[-1].name.startswith("gemv1") and layer.kernel.name == "triton (reference for splitk16)"


@pytest.mark.parametrize("tiles", [1, 2])
def test_a_failed_tile_gives_way_to_a_spare_one(monkeypatch, tiles):
    sabotage(monkeypatch, Regime.SPLITK16, "y = total", "y = -total", tiles)
    layer = checked_layer(LinearSpec(IntEncoding(16, 512, 4, 64), torch.float16, RowTransform(Norm.RMS, 1e-5)))
    x = layer.input(7)
    with pytest.warns(QCompileWarning, match="runs splitk16 on a spare tile"):
        y = layer.kernel(x.to(DEVICE), layer.operands())
    assert relative_error(y.cpu(), layer.expected(x, None)[0]) < 1e-3
    assert layer.kernel.name == "triton (a spare tile for splitk16)"


@pytest.mark.parametrize("kind", [RuntimeError, IndexError])  # the second is C++'s `out_of_range`, from a pass
def test_a_build_error_shows_its_first_cause_whole(kind):
    from triton.runtime.errors import PTXASError

    shown = r"(?s)Feature 'x' requires sm_80.*Repro command.*led to.*at 3:4"
    with pytest.raises(KernelBuildError, match=shown), launch.building("a kernel"):
        raise kind("at 3:4") from PTXASError("error: Feature 'x' requires sm_80\n\nRepro command: ptxas")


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


def test_tritons_own_cache_moves_to_ours_if_it_cannot_be_written(monkeypatch, tmp_path):
    from gpu.simulated import simulated
    from triton import knobs

    (tmp_path / "file").touch()
    with simulated("sm_90"), knobs.cache.scope():
        monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path))
        for given, taken in ((tmp_path / "own",) * 2, (tmp_path / "file" / "own", tmp_path / "triton")):
            knobs.cache.dir = str(given)
            launch.platform_of(torch.device("cuda"))
            assert knobs.cache.dir == str(taken)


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
