"""What a decode step launches, and what becomes of a layer on a GPU with little room, on the simulated device."""

import warnings
from collections import Counter

import pytest
import torch
from gpu import cases
from gpu.simulated import simulated
from gpu.test_compile import CALIBRATED
from models import language_model, relative_error, tokens

import qcompile
from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import LinearSpec, RowTransform
from qcompile.codegen.triton import configs
from qcompile.codegen.triton.configs import Regime
from qcompile.codegen.triton.plan import plan
from qcompile.codegen.triton.platform import PLATFORMS
from qcompile.errors import QCompileWarning
from qcompile.ir.encodings import IntEncoding, Zero
from qcompile.ir.rounding import Rounding
from qcompile.runtime.gpu import attention, launch, target

pytestmark = pytest.mark.filterwarnings("error::qcompile.errors.QCompileWarning")
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}


@pytest.fixture(autouse=True)
def on_the_device(monkeypatch):
    monkeypatch.setattr(cases, "DEVICE", torch.device("cuda"))
    monkeypatch.setattr(attention.PagedSpec, "splits", lambda *_: 2)


@pytest.fixture
def unchecked(monkeypatch):
    """Skip the checks on first use, which are most of the interpreter's time."""
    monkeypatch.setattr(target.TritonKernel, "_check", lambda *_: None)


def one_token(gpu, model, batch):
    """The launches of a step that is replayed."""
    session, token = model._engine.decoder.open(batch, 4), torch.ones(batch, 1, dtype=torch.int64, device="cuda")
    session.advance(token, torch.ones(batch, 1, dtype=torch.int64))
    gpu.launches.clear()
    replays = gpu.replays
    session.advance(token, torch.ones(batch, 1, dtype=torch.int64))
    assert gpu.replays == replays + 1
    return list(gpu.launches)


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        ({}, {1: 5}),
        ({"method": "rtn", "rotate": ("online", "R2", "R4")}, {1: 5, 8: 5}),
        ({"scheme": "W8A8"}, {1: 5}),
        ({"scheme": "W4A4KV4"}, {1: 5}),
    ],
)
def test_launches_for_each_layer_and_token(settings, counts, unchecked):
    with simulated("sm_90") as gpu:
        one, two = (
            qcompile.compile(language_model(num_hidden_layers=layers, **SMALL), device="cuda", **settings)
            for layers in (1, 2)
        )
        for batch, count in counts.items():
            short, long = (Counter(one_token(gpu, model, batch)) for model in (one, two))
            assert (long - short).total() == count, long - short
            assert short.total() - count <= 8, short


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90", "gfx942"])
@pytest.mark.parametrize(("hidden", "wide"), [(576, 1536), (4096, 11008), (8192, 28672)])
def test_a_full_sized_layer_takes_no_more_than_its_bar(arch, hidden, wide):
    """The simulator would take hours over these, so their plans are counted. Attention is one more launch."""

    def launches(rows, bits=0):
        norm = {"norm": CALIBRATED.norm, "gain": True}
        block = {"hadamard": 1024 if bits else 64}
        shapes = [(3 * hidden, hidden, norm | block), (hidden, hidden, {}), (2 * wide, hidden, norm | block)]
        for outputs, columns, steps in [*shapes, (hidden, wide, block)]:
            prologue = RowTransform(**steps, rounding=Rounding.of(bits, None, columns) if bits else None)
            form = IntEncoding(outputs, columns, bits or 4, {0: 64, 4: 128, 8: columns}[bits])
            yield from plan(LinearSpec(form, torch.float16, prologue), Regime.of(rows), PLATFORMS[arch])

    for rows in (1, 8):
        assert len([*launches(rows)]) == 4 and len([*launches(rows, 8)]) <= 7 and len([*launches(rows, 4)]) <= 7


def test_experts_that_are_left_in_float_are_captured(unchecked):
    model, ids = language_model("mixtral", num_hidden_layers=1, intermediate_size=32, **SMALL), tokens(1, 3)
    options = {"max_new_tokens": 3, "eos_token_id": None}
    with simulated("sm_90") as gpu:
        compiled = qcompile.compile(model, "float", rotate=(), device="cuda")
        assert torch.equal(compiled.generate(ids.cuda(), **options).cpu(), model.generate(ids, **options))
        assert gpu.captures == 1 and gpu.replays and any(name.startswith("experts_gemv1") for name in gpu.launches)


def test_experts_are_sorted_in_one_launch(unchecked):
    spec = LinearSpec(IntEncoding(16, 128, 4, 64), torch.float16, experts=2, fan=2)
    with simulated("sm_90") as gpu:
        generator = target.TritonTarget("cuda")
        kernel, weight = generator.build([spec])[spec], cases.random_weight(spec.weight)[0]
        operands = Operands(generator.pack_experts([weight] * 2), chosen=torch.eye(2).long().cuda())
        x = torch.randn(2, 1, 128).half()
        on_gpu = x.cuda()
        gpu.launches.clear()
        y = kernel(on_gpu, operands)
        assert len(gpu.launches) == 4, gpu.launches  # with the gather, the product and the scatter
        assert relative_error(y.cpu(), (x.float() @ weight.dequantize().T).expand(2, 2, 16)) < 2e-3


@pytest.mark.parametrize("arch", ["sm_75", "gfx942"])
def test_prefill_and_decoding_on_gpus_with_64_kb(arch, unchecked):
    """test_compile.py checks that the same tiles fit."""
    with simulated(arch):
        layer = cases.Layer(LinearSpec(IntEncoding(32, 512, 4, 64), torch.float16))
        for rows in (513, 1):
            layer.check(layer.input(rows))


def test_a_tile_that_does_not_fit_costs_only_itself(monkeypatch):
    monkeypatch.setattr(configs, "_default", lambda *_: configs.Config(64, 32, 4, 8))
    monkeypatch.setattr(configs, "fits", lambda *_: True)
    with simulated("sm_86", compiles=True):
        layer = cases.Layer(LinearSpec(IntEncoding(32, 1024, 4, 128), torch.float16))
        x = layer.input(20)
        with pytest.warns(QCompileWarning, match="a spare tile.*OutOfResources.*shared memory"):
            y = layer.kernel(x.cuda(), layer.operands())
        assert relative_error(y.cpu(), layer.expected(x, None)[0]) < 1e-3
        assert layer.kernel.name == "triton (a spare tile for splitk64)"


def test_w8a8_on_a_t4_multiplies_floats_and_says_so():
    model, x = torch.nn.Sequential(torch.nn.Linear(256, 32)).half(), torch.randn(1, 256).half()
    with simulated("sm_75", compiles=True) as gpu:
        with pytest.warns(QCompileWarning, match="as floats.*sm_80"):
            compiled = qcompile.compile(model, "W8A8", (x,), device="cuda")
        with warnings.catch_warnings(action="error", category=QCompileWarning):
            assert relative_error(compiled(x.cuda()).cpu(), model(x).detach()) < 0.02
        assert [layer.kernel for layer in compiled.report.layers] == ["triton (float products)"]
        assert not any(gpu.spills.values())


def test_the_first_layer_to_run_compiles_for_all(monkeypatch):
    batches, precompile = [], launch.precompile
    monkeypatch.setattr(target, "precompile", lambda x, device: batches.append(x := list(x)) or precompile(x, device))
    specs = [LinearSpec(IntEncoding(rows, 128, 4, 64, Zero.IMPLIED), torch.float16) for rows in (8, 16, 24)]
    with simulated("sm_90"):
        layer = cases.Layer(specs[0])
        layer.target.build(specs[1:])
        layer.check(layer.input(7))
    assert [sorted(source.name for source in batch) for batch in batches] == [
        [f"splitk16_{rows}x128_w4g64_fp16" for rows in (16, 24, 8)]
    ]


def test_kernels_are_built_at_their_launch_once_the_main_thread_has_ended(monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    with simulated("sm_90"):
        layer = cases.Layer(LinearSpec(IntEncoding(8, 128, 4, 64), torch.float16))
        layer.check(layer.input(7))
