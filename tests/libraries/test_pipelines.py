"""transformers' pipelines give the original's results from a compiled model, and from its folder."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from encoders import SIZES, TEXTS, assert_alike, saved_encoder, word_pieces
from models import randomize
from transformers import pipeline

import qcompile
from qcompile import QCompileError
from qcompile.formats import MODEL_TYPE


def compiled(source, folder, **settings):
    (q := qcompile.compile(source, "float", kernels="reference", **settings)).save(folder)
    return q


def check(task, source, q, folder, inputs, caplog, **settings):
    original = pipeline(task, str(source))
    tools = {
        name: x for name in ("tokenizer", "feature_extractor", "image_processor") if (x := getattr(original, name))
    }
    expected = original(inputs, **settings)
    transformers.logging.get_logger().addHandler(caplog.handler)
    try:
        for ours in (pipeline(task, q, **tools), pipeline(task, str(folder), model_kwargs={"kernels": "reference"})):
            assert isinstance(ours.model, qcompile.CompiledModel)
            assert_alike(ours(inputs, **settings), expected)
    finally:
        transformers.logging.get_logger().removeHandler(caplog.handler)
    assert "not supported" not in caplog.text


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    root, labels = tmp_path_factory.mktemp("classifier"), ["contradiction", "neutral", "entailment"]
    names = {"id2label": dict(enumerate(labels)), "label2id": {x: index for index, x in enumerate(labels)}}
    source = saved_encoder(root / "float", transformers.AutoModelForSequenceClassification, "distilbert", **names)
    return source, compiled(source, root / "artifact"), root / "artifact"


def test_text_classification(classifier, caplog):
    check("text-classification", *classifier, TEXTS, caplog, top_k=None, batch_size=2)
    check("zero-shot-classification", *classifier, TEXTS[:2], caplog, candidate_labels=["pets", "news"])


def test_arguments_and_outputs_after_loading(classifier):
    auto = transformers.AutoModelForSequenceClassification
    original, q = auto.from_pretrained(classifier[0]), auto.from_pretrained(classifier[2], kernels="reference")
    batch = word_pieces()(TEXTS, TEXTS, padding=True, return_tensors="pt", return_special_tokens_mask=True)
    for switches in ({}, {"return_dict": False}, {"return_dict": True, "output_hidden_states": False, "labels": None}):
        assert_alike(q(**batch, **switches), original(**batch, **switches))
    with pytest.raises(QCompileError, match="'output_hidden_states' is not supported"):
        q(**batch, output_hidden_states=True)
    q.config.output_attentions = True
    with pytest.raises(QCompileError, match="'output_attentions' is not supported"):
        q(**batch)
    assert next(q.half().parameters()).dtype == torch.float16


def test_an_auto_class_opens_only_its_own_kind(classifier):
    for auto in (transformers.AutoModel, transformers.AutoModelForMaskedLM, transformers.AutoModelForCausalLM):
        with pytest.raises(QCompileError, match=f"DistilBertForSequenceClassification, .* {auto.__name__} opens"):
            auto.from_pretrained(classifier[2])


def test_an_older_artifact_goes_by_its_source(classifier, tmp_path):
    shutil.copytree(classifier[2], tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": MODEL_TYPE}))
    with pytest.raises(QCompileError, match="not what AutoModel opens"):
        transformers.AutoModel.from_pretrained(tmp_path)


def test_changes_to_the_config_take_effect_or_are_refused(classifier, tmp_path):
    def opened(**changes):
        auto = transformers.AutoModelForSequenceClassification
        return auto.from_pretrained(classifier[2], kernels="reference", **changes)

    opened(id2label=dict(enumerate("abc"))).save_pretrained(tmp_path)
    q = qcompile.load(tmp_path, kernels="reference")
    assert q.config.id2label[2] == "c"
    q.config.id2label = dict(enumerate("ab"))
    with pytest.raises(QCompileError, match="3 labels, not 2"):
        q.save(tmp_path)
    assert opened(num_labels=3, n_layers=1, dropout=0.5, load_in_8bit=False).config.id2label[2] == "entailment"
    for name in ("is_causal", "n_layers", "tie_word_embeddings"):  # a change to nothing is still a change
        with pytest.raises(QCompileError, match=f"does not support '{name}'"):
            opened(**{name: False})
    for changes, message in (({"num_labels": 5}, "3 labels, not 5"), ({"return_dict": False}, "change return_dict")):
        with pytest.raises(QCompileError, match=message):
            opened(**changes)


@pytest.mark.parametrize(
    ("task", "auto", "texts"),
    [
        ("token-classification", transformers.AutoModelForTokenClassification, TEXTS),
        ("fill-mask", transformers.AutoModelForMaskedLM, ["A [MASK].", "Two [MASK] run."]),
    ],
)
def test_other_heads(task, auto, texts, tmp_path, caplog):
    source = saved_encoder(tmp_path / "float", auto, "distilbert")
    check(task, source, compiled(source, tmp_path / "artifact"), tmp_path / "artifact", texts, caplog, batch_size=2)


def without_class_names(folder):
    """Older checkpoints leave transformers to infer their processors' classes from the model type."""
    settings = json.loads((path := folder / "preprocessor_config.json").read_text())
    path.write_text(json.dumps({key: x for key, x in settings.items() if not key.endswith(("_type", "_class"))}))


def test_image_classification(tmp_path, caplog):
    image = pytest.importorskip("PIL.Image").fromarray(
        np.random.default_rng(0).integers(255, size=(20, 30, 3), dtype="u1")
    )
    config = transformers.ViTConfig(**SIZES, image_size=16, patch_size=8, num_labels=4)
    randomize(transformers.ViTForImageClassification(config)).save_pretrained(source := tmp_path / "float")
    transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(source)
    without_class_names(source)
    check("image-classification", source, compiled(source, tmp_path / "q"), tmp_path / "q", [image], caplog)


def test_speech_recognition_by_ctc_with_padding(tmp_path, caplog):
    layers = {"conv_dim": (8,), "conv_stride": (40,), "conv_kernel": (40,), "num_conv_pos_embeddings": 4}
    config = transformers.Wav2Vec2Config(**SIZES, **layers, vocab_size=8, feat_extract_norm="layer")
    randomize(transformers.Wav2Vec2ForCTC(config)).save_pretrained(source := tmp_path / "float")
    letters = ["<pad>", "<s>", "</s>", "<unk>", *"|abc"]
    (source / "vocab.json").write_text(json.dumps({x: index for index, x in enumerate(letters)}))
    transformers.Wav2Vec2CTCTokenizer(source / "vocab.json").save_pretrained(source)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True).save_pretrained(source)
    without_class_names(source)
    sounds = [torch.randn(length).numpy() for length in (900, 500)]
    q = compiled(source, tmp_path / "q")
    check("automatic-speech-recognition", source, q, tmp_path / "q", sounds, caplog, batch_size=2)
