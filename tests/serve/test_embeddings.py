"""`/v1/embeddings`, against sentence-transformers on the float model."""

import json
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest
import transformers
from encoders import SIZES, TEXTS, saved_embedder, saved_encoder
from serve.running import refusal, running

import qcompile
from qcompile.cli.flags import RecipeFlags, RunFlags
from qcompile.cli.subject import open_encoder
from qcompile.serve.http.embeddings import EmbeddingService

library = pytest.importorskip("sentence_transformers")


@contextmanager
def serving(folder, adapters=None, **recipe):
    encoder = open_encoder(str(folder), RecipeFlags(**recipe), RunFlags("cpu", "reference"))
    with closing(EmbeddingService(encoder, "tiny", adapters or {})) as service, running(service) as server:
        yield server


def embed(server, inputs, model="tiny", **fields):
    return np.array([x.embedding for x in server.client.embeddings.create(model=model, input=inputs, **fields).data])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return saved_embedder(tmp_path_factory.mktemp("embedder"))


@pytest.fixture(scope="module")
def original(folder):
    return library.SentenceTransformer(folder, device="cpu")


@pytest.fixture(scope="module")
def server(folder):
    qcompile.compile(folder, "float", kernels="reference").save(artifact := Path(folder).parent / "artifact")
    with serving(artifact) as server:
        yield server


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_they_are_the_librarys(server, original, fields):
    np.testing.assert_allclose(embed(server, TEXTS, **fields), original.encode(TEXTS), atol=1e-5)
    np.testing.assert_allclose(embed(server, TEXTS[0], **fields), original.encode(TEXTS[:1]), atol=1e-5)


def test_token_ids_and_usage(server, original):
    ids = original.tokenizer(TEXTS)["input_ids"]
    np.testing.assert_allclose(embed(server, ids), original.encode(TEXTS), atol=1e-5)
    np.testing.assert_allclose(embed(server, ids[1]), original.encode(TEXTS[1:2]), atol=1e-5)
    assert server.client.embeddings.create(model="tiny", input=TEXTS).usage.prompt_tokens == sum(map(len, ids))


def test_several_batches_keep_their_order(server, original):
    texts = ["a " * (index * 37 % 94 + 1) for index in range(100)]
    np.testing.assert_allclose(embed(server, texts), original.encode(texts), atol=1e-5)


def test_fewer_dimensions_keep_length_one(server, original):
    expected = original.encode(TEXTS, truncate_dim=3, normalize_embeddings=True)
    np.testing.assert_allclose(embed(server, TEXTS, dimensions=3), expected, atol=1e-5)


def test_bad_input_is_refused(server):
    for fields, cause in (
        ({"input": ["a", "a " * 95]}, "97 tokens"),
        ({"input": [5] * 97}, "97 tokens"),
        ({"input": "a" * 10**6}, "characters"),
        ({"input": [5, 1000]}, "vocabulary"),
        ({"input": ["a"] * 2049}, "limit is 2048"),
        ({"input": ["a", ""]}, "empty"),
        ({"input": []}, "empty"),
        ({"input": ["a", [5]]}, "only texts"),
        ({"input": "a", "dimensions": 9}, "the model has 8"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
    ):
        assert cause in refusal(server.send("POST", "/v1/embeddings", fields), 400)["message"]
    assert "/v1/embeddings" in refusal(server.send("POST", "/v1/completions", {"prompt": "a"}), 400)["message"]
    assert json.loads(server.send("GET", "/v1/models/tiny").content)["max_model_len"] == 96


def test_a_bare_float_encoder_is_mean_pooled_and_takes_an_adapter(tmp_path):
    from adapters.lora import saved, with_peft

    bare = saved_encoder(tmp_path / "bare", transformers.AutoModel)
    original = transformers.AutoModel.from_pretrained(bare)
    adapted = with_peft(original, target_modules=["query", "value"])
    tokens = [transformers.AutoTokenizer.from_pretrained(bare)(text, return_tensors="pt") for text in TEXTS]
    with serving(bare, {"tuned": str(saved(adapted, tmp_path / "lora"))}, scheme="float") as server:
        for name, model in (("tuned", adapted), ("tiny", original)):
            expected = np.array([model(**x).last_hidden_state[0].mean(0).tolist() for x in tokens])
            np.testing.assert_allclose(embed(server, TEXTS, name), expected, atol=1e-4)
        np.testing.assert_allclose(embed(server, TEXTS, dimensions=3), expected[:, :3], atol=1e-4)


def test_an_encoder_with_no_tokenizer_is_refused(tmp_path):
    transformers.BertModel(transformers.BertConfig(vocab_size=8, **SIZES)).save_pretrained(tmp_path)
    with pytest.raises(qcompile.QCompileError, match="no tokenizer"):
        open_encoder(str(tmp_path), RecipeFlags(), RunFlags("cpu", "reference"))
