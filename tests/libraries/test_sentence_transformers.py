"""A compiled model within sentence-transformers. The tests of the examples cover a folder and a `CrossEncoder`."""

import copy
import warnings

import pytest
import torch
import transformers
from encoders import TEXTS, assert_alike, saved_embedder

import qcompile

library = pytest.importorskip("sentence_transformers")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = library.SentenceTransformer(saved_embedder(tmp_path_factory.mktemp("embedder")))
    model.max_seq_length, model.prompts["document"] = 12, "d "  # which its folder does not have
    return model


@pytest.fixture(scope="module")
def compiled(original):
    return qcompile.compile(original, "float", kernels="reference")


def test_the_result_is_a_copy_with_a_compiled_inner_model(original, compiled):
    assert type(compiled) is type(original) and isinstance(compiled.transformers_model, qcompile.CompiledModel)
    assert isinstance(original.transformers_model, transformers.BertModel) and "stored" in compiled.report.summary()
    assert_alike(compiled.encode_document(TEXTS), original.encode_document(TEXTS))


@pytest.mark.parametrize("name", ["model", "auto_model"])
def test_in_place_of_the_inner_model_and_in_another_dtype(original, compiled, name):
    model = copy.deepcopy(original)
    setattr(model[0], name, q := copy.deepcopy(compiled[0].model))
    assert model.transformers_model is q
    assert_alike(model.encode(TEXTS, output_value=None), original.encode(TEXTS, output_value=None))
    halved = model.to(torch.bfloat16).encode(TEXTS, convert_to_tensor=True)
    assert model.dtype == halved.dtype == torch.bfloat16
    assert_alike(halved.float(), original.encode(TEXTS), 0.05)


def test_saved_by_either_library_over_the_other(original, compiled, tmp_path):
    def check(folder):
        loaded = library.SentenceTransformer(str(folder), model_kwargs={"kernels": "reference"})
        assert_alike(loaded.encode_document(TEXTS), original.encode_document(TEXTS))

    compiled.transformers_model.save(first := tmp_path / "first")
    compiled.save(str(first), create_model_card=False)
    check(first)
    qcompile.load(first, kernels="reference").save(tmp_path / "second")
    check(tmp_path / "second")


def test_feature_extraction(original, compiled, tmp_path):
    compiled.transformers_model.save_pretrained(tmp_path)
    expected = transformers.pipeline("feature-extraction", original[0].model, tokenizer=original.tokenizer)(TEXTS)
    ours = transformers.pipeline("feature-extraction", str(tmp_path), model_kwargs={"kernels": "reference"})
    assert_alike(ours(TEXTS), expected)


def test_an_example_of_the_whole_model_compiles_it_whole(original):
    given = {"input": dict(original.tokenizer(TEXTS, padding=True, return_tensors="pt"))}
    with warnings.catch_warnings(action="ignore"):
        q = qcompile.compile(original, "float", example_kwargs=copy.deepcopy(given), kernels="reference")
    assert_alike(q(**copy.deepcopy(given))["sentence_embedding"], original(**given)["sentence_embedding"])


def test_a_model_with_nothing_to_compile():
    model = library.SentenceTransformer(modules=[library.sentence_transformer.modules.Normalize()])
    with pytest.raises(qcompile.QCompileError, match="holds no transformers model"):
        qcompile.compile(model)
