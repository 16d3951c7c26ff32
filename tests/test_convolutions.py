"""Convolutions, from the pass to the kernels. The reference is torch's own convolution."""

import copy

import pytest
import torch
import torch.nn.functional as F
from cpu.cases import random_weight
from gpu.simulated import simulated
from graphs import Function, canonical, error_against, ops_of
from models import randomize, relative_error
from torch import nn
from vision import PICTURE, llava, llava_processor

import qcompile
from qcompile.backend import report
from qcompile.codegen.oracle import Operands
from qcompile.codegen.spec import LinearSpec
from qcompile.errors import QCompileError, QCompileWarning
from qcompile.ir import patches as patching
from qcompile.ir.encodings import IntEncoding
from qcompile.ir.ops import Activation, qc
from qcompile.ir.patches import Patches
from qcompile.ir.verify import verify
from qcompile.passes.unfold_convolutions import convolutions_of, unfold_convolutions
from qcompile.runtime.cpu import CppTarget

CONVOLVE = {1: F.conv1d, 2: F.conv2d, 3: F.conv3d}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@torch.no_grad()
def with_statistics(model):
    for norm in (x for x in randomize(model).modules() if hasattr(x, "running_var")):
        norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2), norm.weight[::3].neg_()
    return model.eval()


class Network(nn.Module):
    """A stem, a residual block with a strided shortcut, a depthwise convolution and a narrow one."""

    def __init__(self):
        super().__init__()
        self.stem, self.wide = nn.Conv2d(3, 64, 3), nn.Conv2d(64, 64, 3, 2, 1, bias=False)
        self.norm, self.shortcut = nn.BatchNorm2d(64), nn.Conv2d(64, 64, (3, 5), 2, (1, 2))
        self.depthwise, self.narrow = nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.Conv2d(64, 8, 1)
        self.last = nn.BatchNorm2d(64)

    def forward(self, x):
        x = self.stem(x).relu()
        return self.narrow(self.last(self.depthwise((self.norm(self.wide(x)) + self.shortcut(x)).relu())))


class Branching(Network):
    """Not one graph. The convolutions of `part` are in a graph, and the others are not."""

    def __init__(self):
        super().__init__()
        self.part = nn.Sequential(nn.Conv1d(64, 64, 9), nn.BatchNorm1d(64), nn.Conv1d(64, 64, 1))

    def forward(self, x):
        y = super().forward(x).view(len(x), -1)
        return y + self.part(self.stem(x).flatten(2)).mean((1, 2))[:, None] if x.isfinite().all() else -y


@pytest.fixture(scope="module")
def network():
    model = with_statistics(Network())
    return model, qcompile.compile(model, example_inputs=(torch.randn(2, 3, 13, 16),))


def schemes(report):
    return {layer.name: layer.scheme for layer in report.layers}


@pytest.mark.filterwarnings("ignore:Using padding")
def test_every_kind_of_dense_convolution_becomes_a_linear(monkeypatch):
    def function(m, x):
        frozen = F.conv2d(x, m.strided, m.bias, (2, 1), (1, 2), (1, 2)) * m.gain + m.shift
        twice = [F.conv2d(y, m.shared, padding="same") * m.gain for y in (x, x.flip(2))]
        video = m.norm(F.conv3d(x[:, :, None].expand(-1, -1, 3, -1, -1), m.cube, stride=[2]))
        sound, alone = F.conv1d(x.flatten(2), m.line, padding="valid", dilation=3), F.conv2d(x[0], m.point, m.bias)
        return torch.cat([y.flatten() for y in (frozen, (twice[0] + twice[1]).relu(), video, sound, alone * m.across)])

    kernels = {"strided": (3, 2), "shared": (2, 3), "cube": (2, 2, 2), "line": (4,), "point": (1, 1)}
    vectors = {"bias": (6,), "gain": (6, 1, 1), "shift": (1, 6, 1, 1), "across": (6,)}
    weights = {name: (6, 4, *kernel) for name, kernel in kernels.items()}
    model, x = (
        with_statistics(Function(function, norm=nn.BatchNorm3d(6), **weights, **vectors)),
        torch.randn(2, 4, 7, 6),
    )
    program = canonical(model, x)
    unfold_convolutions(program, convolutions_of(program), folds=True)
    verify(program, "the test")
    ops = ops_of(program)
    assert (ops["linear"], ops["patches"], convolutions_of(program)) == (6, 5, [])
    assert not any("batch_norm" in name for name in ops)
    for slab in (1 << 24, 200, 1):
        monkeypatch.setattr(patching, "_SLAB", slab)
        assert error_against(model, program, x) < 1e-5

    program.find(qc.patches.default)[0].update_arg(2, [0, 1])
    with pytest.raises(QCompileError, match="no convolution can have"):
        verify(program, "the test")


@pytest.mark.parametrize(
    ("channels", "shape", "settings"),
    [
        (64, (2, 19, 31), ((3, 3), [1], [1], [1])),  # pixels are rounded once, and the rows take several slabs
        (5, (2, 4, 6, 5), ((2, 3, 2), [1, 2, 1], [1, 0, 2], [2, 1, 1])),
        (32, (1, 2), ((4,), [1], "same", [2])),
    ],
)
def test_the_cpu_kernel_gathers_its_patches(channels, shape, settings):
    patches, target = Patches.of_convolution(*settings), CppTarget()
    form = IntEncoding(40, patches.taps * channels, 8, 60 if channels == 5 else 64)
    epilogue = {"activation": Activation.RELU, "residual": True, "residual_first": True}
    spec, (weight, values) = LinearSpec(form, torch.float32, **epilogue, patches=patches), random_weight(form)
    kernel, filters = target.build([spec])[spec], values.view(40, *patches.kernel, channels).movedim(-1, 1)
    ordinary = torch.randn(*shape, channels).relu()
    outliers = torch.where(torch.rand(ordinary.shape) < 0.01, 300.0, ordinary)
    # The weights cancel this offset in each tap, so only the guard's second look can keep the result.
    taps = values.view(-1, channels)[:: patches.taps][: channels - 1]
    for x in (ordinary, outliers, ordinary + 1e3 * torch.linalg.svd(taps).Vh[-1].float()):
        exact = CONVOLVE[len(patches.kernel)](x.double().movedim(-1, 1), filters, None, *settings[1:]).movedim(1, -1)
        residual = torch.randn(exact.shape)
        y = kernel(x, Operands(target.pack(weight), residual=residual))
        errors = (y - (exact + residual).relu()).norm(dim=-1)
        assert y.is_contiguous() and (errors <= 0.02 * exact.norm(dim=-1) + 1e-5).all()
    assert kernel(x[:0], Operands(target.pack(weight), residual=residual[:0])).shape == (0, *y.shape[1:])


def test_the_default_quantizes_what_gains_at_8_bits(network, tmp_path):
    model, q = network
    assert schemes(q.report) == dict.fromkeys(("wide", "shortcut"), "W8 g64 asym")
    why = {skip.what: skip.why for skip in q.report.skipped}
    assert "input channels" in why["stem"] and "output channels" in why["narrow"] and "depthwise" in why["depthwise"]
    specs = [node.meta["spec"] for node in q.graph_module.graph.nodes if "spec" in node.meta]
    assert all(spec.patches for spec in specs) and sum(spec.residual_first for spec in specs) == 1
    assert "batch_norm" not in q.graph_module.code
    q.save(tmp_path)
    loaded = qcompile.load(tmp_path)
    for shape in ((1, 3, 3, 3), (3, 3, 30, 21)):
        y = q(x := torch.randn(shape))
        assert 1e-4 < relative_error(y, model(x)) < 0.015 and y.is_contiguous() and torch.equal(loaded(x), y)


def test_on_a_gpu(network):
    (model, q), x = network, torch.randn(1, 3, 8, 7)
    with simulated("sm_90") as gpu:
        y = copy.deepcopy(q).to("cuda")(x.cuda()).cpu()
        assert gpu.launches and relative_error(y, model(x)) < 0.015


def test_overrides_and_ignore_choose_and_calibration_helps(network):
    model, samples = network[0], [(torch.randn(4, 3, 12, 12).cumsum(2),) for _ in range(3)]
    options = {"overrides": {"narrow": "W8A8", "wide": "W3A16"}, "ignore": "shortcut", "kernels": "reference"}
    plain = qcompile.compile(model, example_inputs=samples[0], rotate=(), **options)
    solved = qcompile.compile(model, calibration=samples[1:], method="gptq", rotate=("online", "R4"), **options)
    assert schemes(solved.report) == {"wide": "W3 g128 sym", "narrow": "W8 per-row sym, A8 per-token"}
    exact = model(*samples[0])
    assert relative_error(solved(*samples[0]), exact) < 0.8 * relative_error(plain(*samples[0]), exact)


def test_own_code(tmp_path):
    model, x = with_statistics(Branching()), torch.randn(2, 3, 9, 8)
    with pytest.warns(QCompileWarning, match="its own code"):
        q = qcompile.compile(model, calibration=[(torch.randn(4, 3, 12, 12),)], kernels="reference")
    assert schemes(q.report).keys() == {"wide", "shortcut", "part.0"} and q.report.quantized_fraction > 0.8
    assert all(layer.method == "gptq" for layer in q.report.layers)
    assert any(skip.what == "part.2" and "32,768 weights" in skip.why for skip in q.report.skipped)
    q.save(tmp_path)
    loaded = qcompile.load(tmp_path, model=Branching().eval(), kernels="reference")
    assert 1e-4 < relative_error(q(x), model(x)) < 0.015 and torch.equal(loaded(x), q(x))
    with pytest.warns(QCompileWarning, match="held in float too"):
        assert relative_error(q.wide.weight + 0, model.wide.weight) < 0.015


def test_an_override_reaches_a_vision_tower():
    model, options = llava(width=64), {"overrides": {"patch_embedding": "W8A16"}, "kernels": "reference"}
    inputs = llava_processor()(images=[PICTURE], text="<image>What?", return_tensors="pt")
    q = qcompile.compile(model, "float", **options)
    assert list(schemes(q.report).values()) == ["W8 g128 sym"]
    assert 1e-5 < relative_error(q(**inputs).logits, model(**inputs).logits) < 0.015


def test_the_backend(network):
    model, x = network[0], torch.randn(2, 3, 9, 8)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="qcompile", options={"ignore": "shortcut", "kernels": "reference"})
    assert 1e-4 < relative_error(compiled(x), model(x)) < 0.015
    assert schemes(report(compiled)) == {"wide": "W8 g64 asym"}
