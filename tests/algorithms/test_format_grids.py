import pytest
import torch
from graphs import canonical
from models import language_model, relative_error, tokens

import qcompile
from qcompile import QCompileError, Scheme
from qcompile.algorithms.format_grids import BlockGrid, Fp8Grid
from qcompile.algorithms.gptq import ActOrder, gptq
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn
from qcompile.cli.flags import RecipeFlags
from qcompile.ir.encodings import Iq4Encoding, KQuantEncoding, Mxfp4Encoding, Nvfp4Encoding
from qcompile.ir.encodings.levels import IQ4
from qcompile.ir.nodes import layer_name, layers_of, weight_of
from qcompile.ir.program import constant_of
from qcompile.passes.quantize_linears import quantize_linears
from qcompile.passes.recipe import Recipe
from qcompile.pipeline.options import Options
from qcompile.scheme import PRESETS

# Each with a bound on the relative error that it leaves in a Gaussian.
GRIDS = {
    "fp8_tensor": (Fp8Grid.of(None, None, None), 0.028),
    "fp8_block": (Fp8Grid.of(128, 16, torch.bfloat16), 0.028),
    "nvfp4": (BlockGrid.of(Nvfp4Encoding, 4), 0.085),
    "mxfp4": (BlockGrid.of(Mxfp4Encoding, 4), 0.115),
    "iq4_xs": (BlockGrid.of(Iq4Encoding, 4), 0.078),
    "iq4_nl": (Grid(4, 32, True, levels=IQ4), 0.077),
    **{f"q{b}_k": (BlockGrid.of(KQuantEncoding, b), x) for b, x in enumerate((0.28, 0.15, 0.074, 0.038, 0.019), 2)},
}
each_grid = pytest.mark.parametrize(("grid", "bound"), GRIDS.values(), ids=GRIDS)


@each_grid
def test_rounding_meets_the_format_s_error_and_gptq_lowers_that_of_the_output(grid, bound):
    weight, x = (
        torch.randn(24, 512) / 50,
        torch.randn(2000, 512) @ (torch.randn(512, 512) * torch.logspace(0, -2, 512)).T,
    )
    rounded = rtn(weight, grid, clip=True)
    assert rounded.encoding == grid.encoding(24, 512) and relative_error(rounded.dequantize(), weight) < bound
    assert {name: (x.shape, x.dtype) for name, x in rounded.tensors.items()} == rounded.encoding.tensor_types()
    solution = gptq(weight, x.T @ x / len(x), grid, ActOrder.GROUP, clip=True)
    solved = solution.weight.dequantize()[:, solution.order.argsort()]
    errors = [relative_error(x @ w.T, x @ weight.T) for w in (solved, rounded.dequantize())]
    assert errors[0] < 0.6 * errors[1]


@each_grid
def test_zeros_constants_and_outliers_stay_near(grid, bound):
    weight = torch.randn(6, 256)
    weight[0], weight[1], weight[2], weight[3, :32], weight[4, 5] = 0, 1.5, -1.5, 0, 30
    for packed in rtn(weight, grid), gptq(weight, torch.eye(256), grid, ActOrder.STATIC, clip=True).weight:
        assert ((packed.dequantize() - weight).norm(dim=1) <= 2.5 * bound * weight.norm(dim=1) + 1e-5).all()
    assert rtn(torch.zeros(2, 256), grid, clip=True).dequantize().abs().max() < 1e-6


def test_a_short_last_group_is_held_and_a_huge_weight_is_refused():
    weight = torch.randn(20, 141)
    for name in "fp8_block", "nvfp4", "mxfp4":
        assert relative_error(rtn(weight, GRIDS[name][0], clip=True).dequantize(), weight) < 1.05 * GRIDS[name][1]
    with pytest.raises(QCompileError, match="too large for Q4_K"):
        rtn(torch.randn(2, 256) * 1e9, GRIDS["q4_k"][0])


def test_fp8_blocks_are_torch_s_own_rounding_at_each_block_s_scale():
    weight = torch.randn(40, 200)
    packed = rtn(weight, Fp8Grid.of(128, 32, None)).dequantize()
    for rows, columns in ((r, c) for r in (slice(32), slice(32, 40)) for c in (slice(128), slice(128, 200))):
        scale = weight[rows, columns].abs().max() / 448
        assert torch.equal(
            packed[rows, columns], (weight[rows, columns] / scale).to(torch.float8_e4m3fn).float() * scale
        )


class Siblings(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (torch.nn.Linear(32, 8) for _ in range(3))

    def forward(self, x):
        return self.q(x) * self.k(x) + self.v(x)


@pytest.mark.parametrize(
    ("scheme", "shared"), [("NVFP4A16", "units"), (Scheme(encoding="fp8", group_rows=-1), "scales")]
)
def test_siblings_share_their_tensor_s_scale_without_data(scheme, shared):
    model = Siblings()
    model.v.weight.data *= 9
    program = canonical(model, torch.randn(3, 32))
    quantize_linears(program, Recipe(PRESETS.get(scheme, scheme)))
    weights = {layer_name(x): constant_of(weight_of(x)) for x in layers_of(program)}
    assert torch.cat([weights[x].load().tensors[shared] for x in "qkv"]).unique().numel() == 1


@pytest.mark.parametrize(
    ("preset", "schemes", "bound"),
    [
        ("FP8_BLOCK", {"FP8 128x128, A-FP8 g128"}, 0.1),
        ("MXFP4A16", {"MXFP4"}, 0.25),
        ("Q5_K", {"Q5_K", "W5 g32 sym"}, 0.1),
    ],
)
def test_a_model_is_calibrated_saved_and_loaded(preset, schemes, bound, tmp_path):
    model, ids = language_model(num_hidden_layers=1, hidden_size=64, intermediate_size=256), tokens()
    settings = {"method": "gptq", "rotate": ("R2", "R4"), "act_order": "static", "kernels": "reference"}
    q = qcompile.compile(model, preset, calibration=tokens(8, 64), **settings)
    assert {x.scheme for x in q.report.layers if "proj" in x.name} == schemes
    assert any("blocks of 256" in x.what for x in q.report.skipped) == (preset == "Q5_K")
    assert relative_error(q(ids).logits, model(ids).logits) < bound
    q.save(tmp_path)
    assert torch.equal(qcompile.load(tmp_path, kernels="reference")(ids).logits, q(ids).logits)


@pytest.mark.parametrize("calibration", [None, tokens(1, 64)], ids=["made up", "given"])
def test_mxfp4_s_channels_are_not_scaled_without_a_rotation(calibration):
    settings = {"kernels": "reference"} | ({} if calibration is None else {"calibration": calibration, "rotate": ()})
    assert qcompile.compile(language_model(num_hidden_layers=1), "MXFP4A16", **settings).report.scaled_spaces == 0


def test_bits_and_groups_follow_the_encoding_unless_they_are_given():
    assert Scheme(encoding="fp8") == Scheme(8, -1, encoding="fp8")
    assert Scheme(encoding="nvfp4") == Scheme(4, 16, encoding="nvfp4")
    assert RecipeFlags(encoding="k", bits=6).arguments("none")["scheme"] == Scheme(6, 16, encoding="k")
    for settings, message in [
        ({"bits": 4, "encoding": "fp8"}, "8 for encoding='fp8'"),
        ({"group_size": 64, "encoding": "mxfp4"}, "32 for MXFP4"),
        ({"bits": 8, "encoding": "k"}, "from 2 to 6"),
        ({"group_rows": 128}, "group_rows must be"),
        ({"group_size": 128, "group_rows": None, "encoding": "fp8"}, "None if group_rows is"),
    ]:
        with pytest.raises(QCompileError, match=message):
            Scheme(**settings)


def test_another_width_stays_within_what_the_format_holds():
    overrides = RecipeFlags(scheme="IQ4_XS", override=["a=3", "b=4", "c=6"]).arguments("none")["overrides"]
    assert list(overrides.values()) == [PRESETS[name] for name in ("Q3_K", "IQ4_XS", "Q6_K")]
    flags = RecipeFlags(target="gguf", size="1GB", override=["a=8", "b=5:32"])
    options = Options.of(flags.arguments("none") | {"seed": 0})
    assert options.overrides == {"a": Scheme(8, 32, symmetric=True, encoding="int"), "b": Scheme(5, 32)}
    assert RecipeFlags(target="fp8", encoding="fp8").arguments("none")["scheme"] == PRESETS["FP8_BLOCK"]
