"""The report's `output_error`, against the compiled model's own outputs in float64."""

import math

import pytest
import torch
import transformers
from models import VOCABULARY, language_model, randomize, relative_error, tokens
from tokenizer import tiny_tokenizer
from torch import nn
from vision import PICTURE, llava, llava_processor

import qcompile
import qcompile.api
from qcompile import QCompileWarning, Scheme
from qcompile.calibration.data import make_batches, read_samples
from qcompile.calibration.distance import LARGEST, RelativeError
from qcompile.pipeline import job, output_error
from qcompile.pipeline.held_out import hold_out

PLAIN = {"method": "rtn", "rotate": (), "kernels": "reference"}
pytestmark = pytest.mark.filterwarnings("ignore:The model runs its own code")


def divergences(original, quantized, *args, **kwargs):
    with torch.no_grad():
        p, q = (model(*args, **kwargs).logits.double().log_softmax(-1) for model in (original, quantized))
    return (p.exp() * (p - q)).sum(-1)


@pytest.fixture
def split(monkeypatch):
    """The samples that the last run fitted, and those that it measured on."""
    found = []

    def recording(*args):
        fitted, held = hold_out(*args)
        found[:] = fitted, held.samples
        return fitted, held

    monkeypatch.setattr(job, "hold_out", recording)
    return found


def test_a_language_model_is_scored_on_tokens_that_no_solver_saw(split, tmp_path):
    model, rows = language_model(), [tokens(1, 20 + seed % 3, seed)[0] for seed in range(48)]
    scheme = Scheme(4, 16, activation_bits=8, kv_bits=4)
    q = qcompile.compile(model, scheme, calibration=rows, **PLAIN | {"method": "gptq", "act_order": "group"})
    fitted, held = split
    seen = make_batches(fitted, q._stored.signature, qcompile.report.Report())
    seen, unseen = [row.tolist() for x in seen for row in x.inputs[0]], [x.args[0][0].tolist() for x in held]
    assert len(unseen) == 3 and sorted(seen + unseen) == sorted(row.tolist() for row in rows)
    expected = torch.cat([divergences(model, q, x.args[0])[0] for x in held])
    on = f"{len(expected)} tokens held out from the calibration data"
    value = pytest.approx(float(expected.mean()), rel=0.02)
    assert q.report.to_dict()["output_error"] == {"kind": "kl", "value": value, "on": on}
    assert q.report.calibration_tokens == sum(map(len, rows))
    assert all(text.startswith("output error: KL divergence 0.") for text in (str(q.report), q.report.summary()))
    q.save(tmp_path)
    assert qcompile.load(tmp_path, kernels="reference").report.output_error == q.report.output_error


def test_one_long_text_gives_up_its_end_and_a_short_one_nothing():
    (fitted,), held = hold_out(read_samples(ids := tokens(1, 1600), None), True, None)
    assert fitted.kwargs["attention_mask"][0].tolist() == [True] * 1500 + [False] * 100
    assert torch.equal(held.samples[0].args[0], ids[:, 1500:]) and not held.is_fitted
    fitted, held = hold_out(samples := read_samples(tokens(4, 50), None), True, None)
    assert fitted == held.samples == samples and held.is_fitted


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_a_file_has_further_rows_that_cost_the_fit_nothing(tmp_path, name):
    (path := tmp_path / name).write_text("".join(f'"This is line {i} of the whole file."\n' for i in range(600)))
    fitted, held = hold_out(read_samples(path, tiny_tokenizer(), with_spare=True), True, None)
    usual, seen, unseen = (
        [tuple(x.args[0][0].tolist()) for x in samples]
        for samples in (read_samples(path, tiny_tokenizer()), fitted, held.samples)
    )
    assert seen == usual and set(seen).isdisjoint(unseen) and 512 <= sum(map(len, unseen)) < 560


def test_with_no_data_a_language_model_samples_text_unless_it_is_large(monkeypatch):
    error = (q := qcompile.compile(model := language_model(), **PLAIN)).report.output_error
    assert "made-up" in error.on and 0.6 < error.value / divergences(model, q, tokens(64, 8))[:, 1:].mean() < 1.6
    monkeypatch.setattr(output_error, "_MOST_WEIGHTS", 1000)
    report = qcompile.compile(model, **PLAIN).report
    assert report.output_error is None and "output_error" in [skip.what for skip in report.skipped]


class Heads(nn.Module):
    """Its outputs are large, small and integers. It draws noise, and takes padding."""

    def __init__(self, branches):
        super().__init__()
        self.body, self.large, self.small, self.branches = *(nn.Linear(32, 32) for _ in range(3)), branches

    def forward(self, x, attention_mask):
        hidden = self.body(x + attention_mask[..., None]).relu()
        if self.branches and hidden.sum() < 0:
            hidden = -hidden
        return 100 * self.large(hidden) + torch.rand_like(x), self.small(hidden), hidden.argmax(-1)


@pytest.mark.parametrize("branches", [False, True])
def test_a_module_reports_its_worst_output_without_padding(split, branches):
    model, x, mask = Heads(branches), torch.randn(8, 4, 6, 32), (torch.arange(6) < 4).long().expand(4, 6)
    x[:, :, 4:] *= 1000
    samples = [{"x": batch, "attention_mask": mask} for batch in x]
    q = qcompile.compile(model, calibration=samples, overrides={"small": Scheme(3)}, ignore="body", **PLAIN)
    (held,) = {sample.origin for sample in split[1]} - {sample.origin for sample in split[0]} or [None]
    assert (held is not None) == branches  # without a graph, nothing shows that a batch may be cut
    inputs = {name: torch.cat([sample.kwargs[name] for sample in split[1]]) for name in samples[0]}
    expected = relative_error(q(**inputs)[1][:, :4], model(**inputs)[1][:, :4].detach())
    assert (q.report.output_error.kind, q.report.output_error.value) == ("relative", pytest.approx(expected, rel=1e-3))
    assert q.report.output_error.on == f"{4 if branches else 2} samples held out from the calibration data"


def test_a_large_error_is_a_warning():
    model, x = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64)), torch.randn(4, 64)
    with pytest.warns(QCompileWarning, match="LARGE, relative error 0.*, on the example"):
        q = qcompile.compile(model, Scheme(2), (x,), **PLAIN)
    assert q.report.output_error.value == pytest.approx(relative_error(q(x), model(x).detach()), rel=1e-3)


def test_a_measurement_that_fails_or_has_no_values_loses_no_model():
    class Picks(nn.Linear):
        def forward(self, x, rows):
            return super().forward(x)[rows]

    model, x = Picks(32, 8), torch.randn(4, 32)
    samples = [(x, torch.tensor([0, 9 if index == 4 else 1])) for index in range(8)]  # the held one is out of range
    with pytest.warns(QCompileWarning, match="cannot be measured: index 9"):
        assert qcompile.compile(model, calibration=samples, **PLAIN).report.output_error is None
    report = qcompile.compile(model, example_inputs=(x, torch.arange(0)), **PLAIN).report
    assert report.output_error is None and "no values" in report.skipped[-1].why


@pytest.mark.parametrize("default", [torch.float64, torch.bfloat16])
def test_the_default_dtype_does_not_matter(default):
    model, pictures = nn.Linear(32, 32), torch.randn(1, 3, 32, 32)
    torch.set_default_dtype(default)
    try:
        q = qcompile.compile(model, example_inputs=(pictures,), kernels="reference")
        assert qcompile.api.plan(model, example_inputs=(pictures,)).seconds > 0
    finally:
        torch.set_default_dtype(torch.float32)
    expected = relative_error(q(pictures), model(pictures).detach())
    assert q.report.made_up_tokens and q.report.output_error.value == pytest.approx(expected, rel=1e-3)


def test_outputs_that_are_integers_or_broken():
    ones = torch.ones(4)
    assert RelativeError().add([torch.tensor([1, 2, 3, 4])], [torch.tensor([1, 2, 3, 5])]).value == 0.25
    assert RelativeError().add([ones], [ones[:3]]).value == RelativeError().add([ones], []).value == 1
    assert RelativeError().add([ones], [ones * math.nan]).value == LARGEST
    assert RelativeError().add([torch.tensor([2, -math.inf])], [torch.tensor([3, -math.inf])]).value == 0.5


def test_an_encoder_decoder_is_scored_on_its_decoders_logits():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    model = randomize(transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes)))
    call = {
        "input_ids": tokens(2, 7),
        "attention_mask": (tokens(2, 7) > 30).long(),
        "decoder_input_ids": tokens(2, 7, 1),
    }
    error = (q := qcompile.compile(model, example_kwargs=call, **PLAIN)).report.output_error
    assert (error.kind, error.value) == ("kl", pytest.approx(float(divergences(model, q, **call).mean()), rel=1e-3))


def test_pictures_run_through_the_tower_and_only_words_count():
    call = llava_processor()(images=[PICTURE], text="<image>What is this?", return_tensors="pt")
    error = (q := qcompile.compile(model := llava(), calibration=[call], **PLAIN)).report.output_error
    expected = divergences(model, q, **call)[call["input_ids"] != 101].mean()
    assert error.value == pytest.approx(float(expected), rel=1e-3) and "too few" in error.on
