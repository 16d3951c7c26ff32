import itertools
import re

import pytest
import torch
from gpu.devices import real_or_simulated
from models import language_model, relative_error
from torch import nn

import qcompile
from qcompile import QCompileError, Scheme, api
from qcompile.algorithms.allocation import Option, Sensitivity, allocate
from qcompile.cli.flags import RecipeFlags
from qcompile.system.sizes import byte_count

WIDTH = 128


class Branches(nn.Module):
    """Three branches of one size, whose outputs count very differently."""

    def __init__(self):
        super().__init__()
        self.faint, self.usual, self.loud = (nn.Linear(WIDTH, WIDTH) for _ in range(3))

    def forward(self, x):
        return self.faint(x.sin()) / 8 + self.usual(x.cos() - 0.6) + self.loud(x.tanh()) * 8


class Gapped(Branches):
    def forward(self, x):
        return super().forward(x) * float(x.isfinite().all().item() if x.sum() != 0 else 2)


class ThroughNumpy(Gapped):
    def forward(self, x):
        y = super().forward(x)
        return y * float(y.numpy().std() > 0)  # which a tensor with a gradient refuses


def sized(model, size, **settings):
    x = torch.randn(96, WIDTH, generator=torch.Generator().manual_seed(1))
    settings = {"calibration": [(x,)], "kernels": "reference"} | settings
    return qcompile.compile(model.eval(), example_inputs=(x[:4],), size=size, **settings)


def bits_of(q):
    return {layer.name: int(layer.bits) for layer in q.report.layers}


@pytest.mark.parametrize(("kind", "settings"), [(Branches, {}), (Gapped, {}), (Branches, {"calibration": None})])
def test_the_layers_that_move_the_output_get_the_bits(kind, settings):
    model, x = kind(), torch.randn(64, WIDTH)
    even = sized(model, None, scheme=Scheme(4, None, encoding="trellis"), **settings)
    q = sized(model, even.report.bytes, **settings)
    bits = bits_of(q)
    assert q.report.bytes <= even.report.bytes and bits["faint"] < bits["loud"] > bits["usual"]
    assert relative_error(q(x), model(x)) < 0.6 * relative_error(even(x), model(x))
    assert any("effect on the output" in choice.why for choice in q.report.choices)


def test_a_size_below_the_smallest_is_refused_with_the_size_that_works():
    model = Branches()
    with pytest.raises(QCompileError, match="too small") as error:
        sized(model, "1KB")
    least = int(re.search(r"is ([\d,]+) bytes", str(error.value))[1].replace(",", ""))
    assert set(bits_of(q := sized(model, least)).values()) == {2} and q.report.bytes <= least
    plan = api.plan(model, example_inputs=(torch.randn(4, WIDTH),), calibration=[(torch.randn(96, WIDTH),)])
    assert plan.size_range[0] == least and "sizes within reach" in plan.summary()
    assert 0.98 * plan.size_range[1] < sized(model, "1GB").report.bytes <= plan.size_range[1]


def test_a_dry_run_gives_the_reach_of_a_size_whatever_bits_it_has():
    model, ids = nn.Sequential(nn.Embedding(50, WIDTH), Branches()).eval(), torch.randint(50, (4, 24))
    given = {"example_inputs": (ids,), "calibration": [(ids,)]}
    reach = api.plan(model, size="1GB", **given).size_range
    assert api.plan(model, Scheme(8, head_bits=16), **given).size_range == reach


def test_code_that_fails_with_gradients_gets_even_bits_and_the_report_says_so():
    q = sized(ThroughNumpy(), 30_000)
    assert 27_000 < q.report.bytes <= 30_000 and "measuring the layers" in [skip.what for skip in q.report.skipped]


@pytest.mark.parametrize("kind", [Branches, Gapped])
def test_a_gpu_measures_the_layers_too(kind):
    with real_or_simulated():
        q = sized(kind(), 30_000, device="cuda", method="rtn")
    assert bits_of(q)["faint"] < bits_of(q)["loud"] and not any("measuring" in x.what for x in q.report.skipped)


def test_rounded_activations_get_the_widths_that_the_target_holds(tmp_path):
    model, target = language_model(num_hidden_layers=1), "compressed-tensors"
    scheme = Scheme(group_size=16, symmetric=True, activation_bits=8)
    q = qcompile.compile(model, scheme, size=41_000, method="rtn", rotate=(), target=target, kernels="reference")
    assert set(bits_of(q).values()) == {6, 8}  # 4 bits have 2 more in scales
    q.export(tmp_path / "out", target)


def test_an_override_too_wide_for_the_trellis_takes_integers():
    flags = RecipeFlags(size="1GB", encoding="trellis", override=["a=8", "b=3"])
    assert flags.arguments("none")["overrides"] == {"a": Scheme(8, encoding="int"), "b": Scheme(3, encoding="trellis")}


def test_ignore_and_overrides_are_kept_and_a_named_method_stays_on_integers():
    q = sized(Branches(), 90_000, ignore="faint", overrides={"loud": Scheme(2, encoding="int")}, method="gptq")
    assert bits_of(q).keys() == {"usual", "loud"} and bits_of(q)["loud"] == 2 and 80_000 < q.report.bytes <= 90_000
    assert not any("trellis" in layer.scheme for layer in q.report.layers)


def test_scales_that_must_be_float32_do_not_break_the_bound():
    model, settings = Branches(), {"method": "rtn", "rotate": (), "scheme": Scheme(group_size=16)}
    size = sized(model, 40_000, **settings).report.bytes
    model.loud.weight.data *= 1e9
    q = sized(model, size, **settings)
    assert q.report.bytes <= size and any("quantized again" in skip.why for skip in q.report.skipped)


@pytest.mark.parametrize(
    ("size", "count"),
    [("70MB", 70_000_000), ("1.5 GiB", 3 << 29), ("4.35mb", 4_350_000), (7e7, 7 * 10**7), ("5000", 5000)],
)
def test_sizes_are_read_as_users_write_them(size, count):
    assert byte_count("size", size) == count


@pytest.mark.parametrize("size", ["big", "70", "-1MB", "", 0, -5, True, float("nan"), [1]])
def test_what_is_no_size_is_refused(size):
    with pytest.raises(QCompileError, match="is not a size"):
        qcompile.compile(nn.Linear(4, 4), size=size)


@pytest.mark.parametrize("seed", range(5))
def test_the_allocation_fits_and_is_near_the_best_of_all(seed):
    torch.manual_seed(seed)
    counts, costs = torch.randint(5, 15, (6,)).tolist(), torch.randn(6).exp().tolist()
    ladders = [[Option(n * bits, c / 4**bits) for bits in range(2, 6)] for n, c in zip(counts, costs, strict=True)]
    budget = int(3.4 * sum(counts))
    size, loss = map(sum, zip(*(x[i] for x, i in zip(ladders, allocate(ladders, budget), strict=True)), strict=True))
    best = min(sum(x.loss for x in each) for each in itertools.product(*ladders) if sum(x.size for x in each) <= budget)
    assert size <= budget and loss < 1.15 * best


def test_a_sensitivity_predicts_the_error_of_noise_and_discounts_what_gptq_removes():
    weight, gains = torch.randn(48, 64) * torch.rand(48, 1), torch.rand(48)
    x = torch.randn(400, 64) + 3 * torch.randn(64)
    found, passes = Sensitivity(weight, centres=False, solves=True), 60
    for index in range(passes + 1):
        found.add((torch.randn(400, 48) * gains).T @ x, is_first=not index)
    noise = torch.randn(50, 48, 64) * weight.square().mean(1, keepdim=True).sqrt()
    assert found.plain / passes == pytest.approx(float(((x @ noise.mT) * gains).square().sum()) / 50, rel=0.2)
    assert 0.05 < found.rows.sum() / found.plain < 0.2


@pytest.mark.parametrize(
    ("scheme", "settings", "is_trellis"),
    [
        (Scheme(3), {}, True),
        (Scheme(2, None), {"calibration": None}, True),
        (Scheme(4), {}, False),
        (Scheme(3, 16), {}, False),
        (Scheme(3), {"method": "gptq"}, False),
        (Scheme(3), {"rotate": ()}, False),
        (Scheme(3, activation_bits=8), {"method": "rtn"}, False),
        ("W3A16", {}, False),
    ],
)
def test_auto_takes_the_trellis_only_where_nothing_calls_for_integers(scheme, settings, is_trellis):
    (layer,) = sized(nn.Linear(WIDTH, 8), None, scheme=scheme, **settings).report.layers
    assert ("trellis" in layer.scheme) == is_trellis
