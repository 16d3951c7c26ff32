"""Mamba, encoders, and encoder-decoders. `benchmarks/models.py` has their checkpoints."""

import pytest
import torch
import transformers
from models import VOCABULARY, language_model, randomize, relative_error, tokens

import qcompile
from qcompile import QCompileError, Scheme

pytestmark = pytest.mark.filterwarnings("error::qcompile.QCompileWarning")
GREEDY = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None}
FINE = Scheme(8, 16)
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


def test_mamba_is_calibrated_on_text_that_it_writes(monkeypatch):
    monkeypatch.setattr("qcompile.pipeline.self_calibration.ROW_LENGTH", 24)
    model, ids = language_model("mamba2", num_hidden_layers=1, dtype=torch.bfloat16), tokens(8, 24)
    solved, nearest = (
        qcompile.compile(model, Scheme(3, 16), kernels="reference", **settings)
        for settings in ({"calibration": "self"}, {"method": "rtn"})
    )
    assert solved.report.calibration_tokens == 32 * 24 and solved.report.layers[-1].scheme.startswith("W8")
    exact = model(ids).logits.detach()
    assert solved(ids).logits.dtype == exact.dtype
    assert relative_error(solved(ids).logits, exact) < relative_error(nearest(ids).logits, exact)


def test_an_encoder_takes_whatever_its_tokenizer_gives(tmp_path):
    model = randomize(transformers.BertModel(transformers.BertConfig(vocab_size=VOCABULARY, **SIZES)))
    compiled = qcompile.compile(model, FINE, calibration=[tokens(2, 9)], kernels="reference")
    compiled.save(tmp_path)
    assert relative_error(compiled(tokens(1, 6))[0], model(tokens(1, 6))[0].detach()) < 0.02
    ids = tokens(3, 6)
    extras = {"attention_mask": (torch.arange(6) < 4).long().repeat(3, 1), "token_type_ids": ids % 2}
    for given in ({}, {"attention_mask": extras["attention_mask"]}, extras):
        for twin in (compiled, qcompile.load(tmp_path, kernels="reference")):
            assert relative_error(twin(ids, **given)[0], model(ids, **given)[0].detach()) < 0.02


def test_an_image_model_needs_no_example():
    config = transformers.ViTConfig(image_size=16, patch_size=4, num_labels=40, **SIZES)
    model, x = randomize(transformers.ViTForImageClassification(config)), torch.randn(1, 3, 16, 16)
    assert relative_error(qcompile.compile(model, FINE, kernels="reference")(x).logits, model(x).logits.detach()) < 0.05


def t5():
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes)), tokens(2, 7)


def whisper():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    config = transformers.WhisperConfig(
        **{f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in sizes.items()},
        **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1),
        **{"vocab_size": VOCABULARY, "d_model": 32, "num_mel_bins": 8, "begin_suppress_tokens": None},
        **{"max_source_positions": 10, "max_target_positions": 16},
    )
    return transformers.WhisperForConditionalGeneration(config), torch.randn(2, 8, 20)


@pytest.mark.parametrize("make", [t5, whisper])
def test_an_encoder_decoder_is_one_graph_and_generates(make, tmp_path):
    model, x = make()
    model, answer = randomize(model), tokens(2, 4)
    settings = {"calibration": [x, x.flip(0)], "method": "gptq", "rotate": ("R2", "R4", "online"), "act_order": "group"}
    compiled = qcompile.compile(model, FINE, **settings, kernels="reference")
    assert {layer.method for layer in compiled.report.layers if "proj" in layer.name or ".q" in layer.name} == {"gptq"}
    exact = model(x, decoder_input_ids=answer).logits.detach()
    assert relative_error(compiled(x, decoder_input_ids=answer).logits, exact) < 0.03
    assert relative_error(compiled(x[:1], decoder_input_ids=answer[:1]).logits, exact[:1]) < 0.03
    assert "model" not in vars(compiled._own)  # no copy of the code was made, so that was the graph
    assert compiled(x, labels=answer).loss == pytest.approx(model(x, labels=answer).loss.item(), rel=0.03)

    wanted = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = compiled.generate(x, **wanted), model.generate(x, **wanted)
    assert relative_error(ours["logits"][0], theirs["logits"][0]) < 0.03
    compiled.save(tmp_path)
    beams = {"max_new_tokens": 4, "num_beams": 2}
    assert torch.equal(qcompile.load(tmp_path, kernels="reference").generate(x, **beams), compiled.generate(x, **beams))
    with pytest.raises(QCompileError, match="no_such_option"):
        compiled.generate(x, no_such_option=1)
