"""An export's model card, as huggingface_hub and a Markdown parser read it, and its facts in GGUF."""

import gguf
import pytest
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt

from qcompile.formats.assets import Assets
from qcompile.formats.card import with_card
from qcompile.formats.external.gguf.file import open_gguf
from qcompile.formats.external.gguf.general import add_general, with_general
from qcompile.report import Layer, OutputError, Report

COMMIT = "c" * 40
THEIRS = b"""---\r
license: other\r
license_name: own-terms\r
base_model: org/parent\r
language: [en]\r
tags: [onnx, chat]\r
model-index: [{name: scores of the float model}]\r
---\r
# Theirs\r
"""
REPORT = Report(
    OutputError("kl", 0.04321, "512 tokens held out from the calibration data"),
    calibration_tokens=8192,
    layers=[
        Layer(name, (1, 1), scheme, "gptq", 0.1) for name, scheme in zip("abc", ["Q4_K", "Q6_K", "Q4_K"], strict=True)
    ],
)


def card_of(source, theirs=THEIRS, **origin):
    assets = with_card(Assets({"README.md": theirs} if theirs else {}, source, **origin), REPORT, "gptq")
    return ModelCard(assets.files["README.md"].decode())


def test_a_card_has_the_base_licence_recipe_and_error_and_then_the_sources_card():
    card = card_of("org/model", commit=COMMIT)
    expected = {"license": "other", "license_name": "own-terms", "language": ["en"], "base_model": "org/model"}
    assert expected.items() < card.data.to_dict().items() and card.data.base_model_relation == "quantized"
    facts = [
        COMMIT,
        "other: own-terms",
        "2 layers in Q4_K (gptq); 1 layer in Q6_K",
        "8,192 tokens",
        "divergence 0.0432",
    ]
    assert all(fact in card.text for fact in facts) and card.text.rstrip().endswith("# Theirs")
    assert "model-index" not in card.content and card.data.tags == ["chat"]


def test_no_path_is_published_and_no_licence_is_invented(tmp_path):
    theirs = f"---\nbase_model: {tmp_path}\ntags: ['base_model:adapter:{tmp_path}']\n---\n"
    card = card_of(str(tmp_path / "tuned"), theirs.encode())
    assert (card.data.base_model, card.data.license) == (None, None) and tmp_path.name not in card.content
    assert "a local model named tuned" in card.text and "not stated" in card.text
    assert card_of(str(tmp_path)).data.base_model is None  # its card names its parent, which was not quantized
    cached = card_of(str(tmp_path / "models--org--model" / "snapshots" / COMMIT), None)
    assert cached.data.base_model == "org/model" and COMMIT in cached.text and tmp_path.name not in cached.content
    for path in ("/home/private/tuned", r"D:\private\tuned"):
        card = card_of(None, with_general(Assets(), {"general.name": path}).files["README.md"])
        assert "# tuned" in card.text and "private" not in card.content


def test_users_text_is_never_markup():
    text = "<img src=x> | [a](b) *c* _d_ `e` &amp; \\ {{ f }}"
    card = card_of(f"/work/{text}\n---\n# g", f"---\nlicense: '{text}'\n---\n".encode())
    lines = [x for x in MarkdownIt().enable("table").parse(card.text) if x.type == "inline"]
    assert {part.type for line in lines for part in line.children} == {"text"} and card.data.license == text
    assert sum(text in part.content for line in lines for part in line.children) == 3


@pytest.mark.parametrize("front", ["a: [", "- a list", "a: &x [1]\nb: *x", "a: !!python/name:os.getcwd"])
def test_metadata_that_is_not_valid_is_kept_as_text(front):
    assert front in card_of("org/model", f"---\n{front}\n---\nText \xff".encode("latin-1")).text


def test_gguf_holds_the_same_facts_and_gives_them_back(tmp_path):
    writer = gguf.GGUFWriter(path := tmp_path / "model.gguf", "llama")
    add_general(writer, with_card(Assets({"README.md": THEIRS}, "org/Phi-3", commit=COMMIT), REPORT, "gguf"), None, "x")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    fields = {name: x.contents() for name, x in gguf.GGUFReader(path).fields.items()}
    assert fields[gguf.Keys.General.BASE_MODEL_REPO_URL.format(id=0)] == "https://huggingface.co/org/Phi-3"
    assert fields[gguf.Keys.General.LICENSE_NAME] == "own-terms" and "0.0432" in fields[gguf.Keys.General.DESCRIPTION]
    assert fields[gguf.Keys.General.NAME] == "Phi 3"  # under the other spelling, llama.cpp needs that model's tokens
    back = with_general(Assets(), open_gguf(path).metadata)
    card = card_of(back.source, back.files["README.md"], commit=back.commit)
    assert (card.data.base_model, card.data.license) == ("org/Phi-3", "other") and COMMIT in card.text
