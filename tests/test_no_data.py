"""With no calibration data, "auto" makes some up. `rotate=()` names the recipe that uses none."""

import pytest
import torch
import transformers
from encoders import SIZES, saved_whisper, word_pieces
from models import language_model, randomize, relative_error, tokens
from torch import nn

import qcompile
from qcompile import Scheme
from qcompile.backend import backend, report
from qcompile.calibration import synthetic
from qcompile.pipeline import estimate

SCHEME = Scheme(4, 32)
OTHERS = "re:.*(self_attn|gate_proj|up_proj).*"


def compiled(model, *example, scheme=SCHEME, **settings):
    return qcompile.compile(model, scheme, example or None, kernels="reference", **settings)


def skips(q):
    return {skip.what: skip.why for skip in q.report.skipped}


def methods(report):
    return {layer.method for layer in report.layers if not layer.scheme.startswith("W8")}


@torch.no_grad()
def with_outliers(model):
    """Make a few hidden channels large. No norm's gain shows which they are."""
    for layer in model.model.layers:
        layer.mlp.up_proj.weight[::16] *= 30
        layer.mlp.down_proj.weight /= 8
    return model


def language_error(q, model):
    return relative_error(q(ids := tokens(8, 32)).logits, model(ids).logits.detach())


def test_a_language_model_samples_text_and_gains_from_it():
    model = with_outliers(language_model(num_hidden_layers=1))
    q, again, other, plain = (compiled(model, **x) for x in ({}, {}, {"seed": 1}, {"rotate": ()}))
    assert language_error(q, model) < 0.9 * language_error(plain, model)
    assert methods(q.report) == {"gptq"} and q.report.rotations["R4"] == 1 and methods(plain.report) == {"rtn"}
    assert (q.report.calibration_tokens, q.report.made_up_tokens, plain.report.made_up_tokens) == (0, 384, 0)
    assert "384 made-up tokens" in q.report.summary() and "held out from made-up text" in q.report.output_error.on
    first, second, third = (x(tokens()).logits for x in (q, again, other))
    assert torch.equal(first, second) and not torch.equal(first, third)


def test_a_preset_or_a_target_keeps_the_model_exportable(tmp_path):
    model = with_outliers(language_model(num_hidden_layers=1))
    for name, settings in {"preset": {"scheme": "W4A16"}, "target": {"target": "dense"}}.items():
        (q := compiled(model, **settings)).export(tmp_path / name, "dense")
        assert methods(q.report) == {"gptq"} and not any(q.report.rotations.values())


def test_with_little_memory_the_data_only_scales_and_rotates(monkeypatch):
    model, needs, original = with_outliers(language_model(num_hidden_layers=1)), [], estimate.Needs._of
    monkeypatch.setattr(estimate.Needs, "_of", lambda job: needs.append(original(job)) or needs[-1])
    monkeypatch.setattr(estimate, "free_memory", lambda device: needs[0].memory // 2)
    q = compiled(model, ignore=OTHERS)
    assert methods(q.report) == {"rtn"} and "too little memory" in skips(q)["GPTQ on made-up data"]
    monkeypatch.undo()
    assert language_error(q, model) < 0.8 * language_error(compiled(model, rotate=(), ignore=OTHERS), model)


def test_random_tokens_stand_in_where_the_draft_fails(monkeypatch):
    monkeypatch.setattr(qcompile.CompiledModel, "generate", lambda *args, **kwargs: 1 / 0)
    q = compiled(language_model(num_hidden_layers=1))
    assert "division by zero" in skips(q)["sampling text"] and methods(q.report) == {"gptq"}


def test_the_backend_makes_up_data_for_a_model_that_names_its_inputs():
    model = with_outliers(language_model(num_hidden_layers=1))
    fast, plain = (
        torch.compile(model, backend=backend, options={"scheme": SCHEME, "kernels": "reference", "ignore": OTHERS} | x)
        for x in ({}, {"rotate": ()})
    )
    with torch.no_grad():
        error = language_error(fast, model)
        assert report(fast).made_up_tokens == 384 and methods(report(fast)) == {"gptq"}
        assert error < 0.8 * language_error(plain, model)


def test_speech_goes_through_the_models_own_extractor(tmp_path, monkeypatch):
    rates, speech = [], synthetic.speech
    monkeypatch.setattr(synthetic, "speech", lambda *args: rates.append(args[1]) or speech(args[1], *args[1:]))
    q = compiled(saved_whisper(tmp_path))
    assert set(rates) == {16_000} and methods(q.report) == {"gptq"} and "made-up data" in q.report.output_error.on


@pytest.mark.parametrize("example", [torch.randn(1, 64), torch.zeros(2, 64), 5 + torch.rand(1, 3, 64)])
def test_a_plain_module_is_no_worse_on_inputs_unlike_its_example(example):
    model = randomize(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 128), nn.GELU(), nn.Linear(128, 512)))
    q, plain = compiled(model, example), compiled(model, example, rotate=())
    assert q.report.made_up_tokens >= 1024 and not any(q.report.rotations.values())
    noise = torch.randn(512, *example.shape[1:])
    unlike = noise, 0.05 * noise, 20 * noise, noise - 3, noise + 2 * torch.randn(64), noise * torch.randn(64).exp()
    ratios = [relative_error(q(x), y := model(x).detach()) / relative_error(plain(x), y) for x in unlike]
    assert max(ratios) < 1.1 and sum(ratios) < len(ratios)


class Constrained(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(10, 32), nn.Linear(32, 32)

    def forward(self, x, ids, places, mask):
        picked = x.gather(1, places.long()[..., None].expand(-1, -1, 32))
        return self.mix(picked.sqrt() + self.table(ids)) * mask[..., None]


def test_inputs_keep_their_constraints():
    ids, mask = torch.tensor([[1, 2, 3]] * 2), torch.tensor([[1.0, 1.0, 0.0]] * 2)
    inputs = torch.rand(2, 3, 32), ids, torch.tensor([[2.0, 0.0, 1.0]] * 2), mask
    q = compiled(model := Constrained(), *inputs)
    assert methods(q.report) == {"gptq"} and relative_error(q(*inputs), model(*inputs).detach()) < 0.1


class Bounded(nn.Linear):
    def forward(self, x):
        return super().forward(x.acos())


def test_a_model_that_fails_on_made_up_data_is_rounded_without_it():
    model, x = Bounded(32, 8), torch.rand(4, 32)
    q = compiled(model, x)
    assert "not finite" in skips(q)["made-up data"] and not q.report.made_up_tokens
    assert torch.equal(q(x), compiled(model, x, rotate=())(x))


def test_weights_that_lie_on_a_grid_stay_there():
    model, x = nn.Linear(64, 32), torch.randn(4, 64)
    model.weight.data = torch.arange(-8.0, 8.0)[torch.rand(32, 4, 16).argsort()].flatten(1) / 8
    assert relative_error(compiled(model, x)(x), model(x).detach()) < 1e-3


@pytest.mark.parametrize(
    ("auto_class", "family", "settings"),
    [
        (transformers.AutoModelForImageClassification, "vit", {"image_size": 16, "patch_size": 4}),
        (transformers.AutoModelForSequenceClassification, "bert", {"num_labels": 1}),
    ],
)
def test_an_encoder_gets_pictures_or_words_and_a_fine_classifier(auto_class, family, settings):
    config = transformers.AutoConfig.for_model(family, vocab_size=101, **SIZES, **settings)
    q = compiled(randomize(auto_class.from_config(config)))
    assert [x.name for x in q.report.layers if x.method == "gptq" and x.scheme.startswith("W8")][-1] == "classifier"
    assert methods(q.report) == {"gptq"} and "held out from made-up data" in q.report.output_error.on


def test_made_up_signals_have_natural_statistics():
    generator = torch.Generator().manual_seed(0)
    picture = synthetic.picture((3, 64, 48), generator)
    assert picture.min() >= 0 and picture.max() <= 1 and picture.diff().std() < 0.7 * picture.std()  # noise has 1.4
    wave = synthetic.speech(48_000, 16_000, generator)
    loudness, power = wave.view(-1, 320).std(1), torch.fft.rfft(wave).abs().square()
    assert loudness.max() > 10 * loudness.min() and power[: len(power) // 2].sum() > 0.6 * power.sum()
    tokenizer = word_pieces()
    ids = synthetic.likely_tokens(8, 20, len(tokenizer), tokenizer, generator)
    assert ids[:, 0].eq(tokenizer.cls_token_id).all() and ids[:, -1].eq(tokenizer.sep_token_id).all()
    counts = synthetic.likely_tokens(64, 64, 1000, None, generator).flatten().bincount(minlength=1000)
    assert counts[:100].sum() > 5 * counts[-100:].sum()
