"""`qcompile eval` on models and files of every kind, against figures that are worked out here."""

import json
import wave

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from encoders import SIZES, TEXTS, saved_encoder, saved_whisper, word_pieces
from models import randomize, relative_error, tokens

import qcompile
from qcompile import QCompileError
from qcompile.calibration.data import read_samples
from qcompile.metrics import accuracy

PLAIN = ("--bits", 3, "--method", "rtn", "--rotate", "none")
REFERENCE = ("--kernels", "reference")
pytestmark = pytest.mark.filterwarnings("ignore:The quantized model is far")


def scored(cli, model, data, *settings):
    """Quantize and score a model. Returns the figures and the compiled model."""
    cli("quantize", model, "-o", out := data.parent / "out", *PLAIN, *REFERENCE, *settings)
    return json.loads(cli("eval", out, "--data", data, "--json", *REFERENCE).out), qcompile.load(
        out, kernels="reference"
    )


def test_a_language_model_on_records_and_on_tensors(cli, files, tmp_path):
    ids, mask = tokens(3, 9), (torch.arange(9) >= torch.tensor([[0], [2], [4]])).long()
    rows = [row[keep != 0] for row, keep in zip(ids, mask, strict=True)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"input_ids": row.tolist()}) for row in rows))
    safetensors.torch.save_file({"input_ids": ids, "attention_mask": mask}, tmp_path / "a.safetensors")
    expected = accuracy(files.original, files.compiled, [row[:6] for row in rows])
    for name in ("a.jsonl", "a.safetensors"):
        found = json.loads(
            cli("eval", files.artifact, "--data", tmp_path / name, "--length", 6, "--json", *REFERENCE).out
        )
        assert (found["tokens"], found["kl"]) == (17, pytest.approx(expected.kl, rel=1e-4))


@torch.no_grad()
def test_a_text_encoder(cli, tmp_path):
    folder = saved_encoder(tmp_path / "bert", transformers.AutoModel)
    (data := tmp_path / "a.csv").write_text("\n".join(["text", *map(json.dumps, TEXTS)]))
    found, q = scored(cli, folder, data)
    calls = [word_pieces()(text, return_tensors="pt") for text in TEXTS]
    actual, expected = ([model(**x) for x in calls] for model in (q, transformers.AutoModel.from_pretrained(folder)))
    vectors, pooled = ([torch.cat([y[i].flatten(0, -2) for y in ys]) for ys in (actual, expected)] for i in (0, 1))
    assert found["relative_error"] == pytest.approx(max(relative_error(*vectors), relative_error(*pooled)), rel=1e-3)
    assert found["cosine"] == pytest.approx(float(torch.cosine_similarity(*vectors).mean()), abs=1e-5)


@torch.no_grad()
def test_a_classifier_on_a_folder_of_pictures(cli, tmp_path):
    image = pytest.importorskip("PIL.Image")
    config = transformers.ViTConfig(**SIZES, image_size=16, patch_size=8, num_labels=20)
    (model := randomize(transformers.ViTForImageClassification(config))).save_pretrained(tmp_path / "vit")
    (processor := transformers.ViTImageProcessorPil(size=16)).save_pretrained(tmp_path / "vit")
    (data := tmp_path / "photos").joinpath("cats").mkdir(parents=True)
    pictures = [image.fromarray(x) for x in np.random.default_rng(0).integers(0, 256, (8, 16, 16, 3), dtype=np.uint8)]
    for index, picture in enumerate(pictures):
        picture.save(data / "cats" / f"{index}.png")
    found, q = scored(cli, tmp_path / "vit", data, "--calibration", data)
    actual, expected = (x(**processor(pictures, return_tensors="pt")).logits for x in (q, model))
    errors = list(map(relative_error, actual, expected))
    assert (found["samples"], found["worst_sample"]) == (8, str(data / "cats" / f"{np.argmax(errors)}.png"))
    assert found["top1_agreement"] == float((actual.argmax(1) == expected.argmax(1)).double().mean())
    assert found["relative_error"] == pytest.approx(relative_error(actual, expected), rel=1e-3)
    assert q.report.output_error.value == pytest.approx(errors[4], rel=1e-3)  # the one that was held out


@torch.no_grad()
def test_whisper_on_recordings_of_another_rate(cli, tmp_path):
    pytest.importorskip("soundfile")
    (data := tmp_path / "clips").mkdir()
    tones = [lambda rate, hertz=hertz: np.sin(2 * np.pi * hertz * np.arange(rate) / rate) / 2 for hertz in (300, 2000)]
    for index, tone in enumerate(tones):
        with wave.open(str(data / f"{index}.wav"), "wb") as file:
            file.setparams((2, 2, 22050, 0, "NONE", ""))
            file.writeframes((tone(22050).repeat(2) * 2**15).astype("<i2").tobytes())
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder := saved_whisper(tmp_path / "whisper"))
    model.config.max_target_positions = 16  # which keeps the answers short
    model.model.decoder.embed_positions.weight.data = model.model.decoder.embed_positions.weight[:16]
    model.save_pretrained(folder)
    found, q = scored(cli, folder, data)
    divergences, same = [], 0
    for tone, sample in zip(tones, read_samples(data, q.processor, model), strict=True):
        features = sample.kwargs["input_features"]
        ideal = q.processor(audio=tone(16000), sampling_rate=16000, return_tensors="pt").input_features
        assert relative_error(features[..., 5:-5], ideal[..., 5:-5]) < 0.01
        answer, other = (
            x.generate(features, max_new_tokens=8, return_dict_in_generate=True).sequences for x in (model, q)
        )
        p, r = (x(features, decoder_input_ids=answer[:, :-1]).logits[0].double().log_softmax(-1) for x in (model, q))
        divergences, same = [*divergences, (p.exp() * (p - r)).sum(-1)], same + torch.equal(answer, other)
    assert (found["kl"], found["same_answers"]) == (pytest.approx(float(torch.cat(divergences).mean()), rel=1e-3), same)
    (data / "2.wav").write_bytes(b"RIFF")
    assert "2.wav: the sound" in cli("eval", tmp_path / "out", "--data", data, status=1).err


def test_arrays_by_position_and_bad_files(tmp_path):
    np.savez(path := tmp_path / "a.npz", x := np.arange(12.0).reshape(3, 4), np.ones(3))
    assert [sample.args[0].tolist() for sample in read_samples(path, None)] == x[:, None].tolist()
    for arrays, message in (([x, np.ones(2)], "one first axis"), ([np.array([{}])], "cannot be read as arrays")):
        np.savez(path, *arrays)
        with pytest.raises(QCompileError, match=message):
            read_samples(path, None)
    with pytest.raises(QCompileError, match="has no file that ends in"):
        read_samples(tmp_path, None)
