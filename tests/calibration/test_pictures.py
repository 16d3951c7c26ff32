"""Pictures reach the model as its own processor prepares them."""

import base64
import io
import json

import pytest
import torch
import transformers
from models import language_model
from tokenizer import tiny_tokenizer
from vision import PICTURE, llava, llava_processor

import qcompile
from qcompile import QCompileError
from qcompile.calibration.data import read_samples
from qcompile.formats.assets import Assets

PICTURE.save(_png := io.BytesIO(), "PNG")
PNG = _png.getvalue()
DATA_URL = "data:image/png;base64," + base64.b64encode(PNG).decode()


@pytest.fixture(scope="module")
def processor():
    return llava_processor()


@pytest.fixture(scope="module")
def model():
    return llava()


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}, ANSWER]


ANSWER = {"role": "assistant", "content": "Noise."}
PLAIN = [{"role": "user", "content": "What?"}, ANSWER]
SHAREGPT = [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "Noise."}]


def expected(processor, text="<s>[user]<image>What?[assistant]Noise."):
    return dict(processor(images=PICTURE, text=text, add_special_tokens=False, return_tensors="pt"))


def check(samples, inputs):
    (sample,) = samples
    assert not sample.is_text and not sample.tokenized and not sample.args
    torch.testing.assert_close(dict(sample.kwargs), inputs, rtol=0, atol=0)


@pytest.mark.parametrize(
    "item",
    [
        asking({"type": "image", "image": PICTURE}),
        asking({"type": "image", "url": DATA_URL}),
        asking({"type": "image", "base64": base64.b64encode(PNG).decode()}),
        {"messages": asking({"type": "image_url", "image_url": {"url": DATA_URL}})},
        {"messages": asking({"type": "image", "text": None}), "images": [PICTURE]},
        {"messages": PLAIN, "image": {"bytes": PNG, "path": None}},
        {"conversations": SHAREGPT, "image": PICTURE.convert("RGBA")},
        {"instruction": "What?", "output": "Noise.", "image": PICTURE},
    ],
)
def test_a_chat_with_a_picture_goes_through_the_processor(item, processor, model):
    before = repr(item)
    samples = read_samples([item], processor, model)
    check(samples, expected(processor))
    assert repr(item) == before
    model(**samples[0].kwargs)


def test_a_path_starts_at_its_files_folder_and_the_processor_is_the_models_own(tmp_path, processor, model):
    (tmp_path / "a b.png").write_bytes(PNG)
    records = [
        {"conversations": SHAREGPT, "image": "a b.png"},
        {"messages": asking({"type": "image", "path": "a b.png"})},
        {"messages": asking({"type": "image", "image": (tmp_path / "a b.png").as_uri()})},
        {"messages": PLAIN},
    ]
    (path := tmp_path / "a.json").write_text(json.dumps(records))
    *samples, text = read_samples(path, processor.tokenizer, model, Assets.of(model, processor).processor)
    assert len(samples) == 3
    for sample in samples:
        check([sample], expected(processor))
    assert text.is_text and processor.decode(text.args[0][0]) == "<s>[user]What?[assistant]Noise."


def test_captions_and_bare_pictures_are_a_users_turn(processor, model):
    for item in ({"text": "Noise.", "image": PICTURE}, {"caption": "Noise.", "image": PICTURE}, (PICTURE, "Noise.")):
        check(read_samples([item], processor, model), expected(processor, "<s>[user]<image>Noise."))
    for item in (PICTURE, {"image": PICTURE, "label": 3}):
        check(read_samples([item], processor, model), expected(processor, "<s>[user]<image>"))


def test_a_processors_output_stays_whole(processor, model):
    datasets = pytest.importorskip("datasets")
    texts = ["<image>a", "<image>" + "long " * 1000]
    batch = processor(images=[PICTURE] * 2, text=texts, padding=True, return_tensors="pt")
    check(read_samples(batch, None, model), dict(batch))
    inputs = expected(processor)
    rows = [{name: x.tolist() for name, x in inputs.items()}, {name: x[0].tolist() for name, x in inputs.items()}]
    for row in rows:
        table = datasets.Dataset.from_list([row | {"id": 7, "text": "a", "labels": row["input_ids"]}])
        for source in (table, table.with_format("torch"), table.with_format("numpy"), iter(table)):
            check(read_samples(source, None, model), inputs)


def test_patches_with_a_grid_get_no_batch_axis():
    patches, ids = torch.randn(16, 12), torch.arange(9)
    whole = {"input_ids": ids[None], "pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 4]])}
    whole["mm_token_type_ids"] = (ids > 4).long()[None]
    for item in (whole, {name: x.squeeze(0) for name, x in whole.items()}):
        check(read_samples([item], None), whole)


def test_a_classifier_is_calibrated_on_pictures():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, patch_size=8, **sizes))
    images = transformers.ViTImageProcessorPil(size=16)
    for item in ((PICTURE, 3), {"image": PICTURE, "label": 3, "name": "noise"}):
        check(read_samples([item], images, model), dict(images(PICTURE, return_tensors="pt")))


@pytest.mark.parametrize(
    ("item", "message"),
    [
        (asking({"type": "image", "url": "https://pictures.invalid/a.png"}), "is a URL, and qcompile fetches none"),
        (asking({"type": "video", "video": "http://pictures.invalid/a.mp4"}), "is a URL"),
        (asking({"type": "image", "path": "missing.png"}), "there is no file 'missing.png'"),
        (asking({"type": "image", "url": "data:image/png;base64,AAAA"}), "cannot be read"),
        (asking({"type": "image"}), "places for 1 pictures, and 'images' holds 0"),
        (asking({"type": "file", "file": "a.pdf"}), "must hold a text, an image"),
        ({"messages": PLAIN, "image": 7}, "7 is not a picture"),
    ],
)
def test_a_picture_that_cannot_be_had_is_an_error(item, message, processor, model, monkeypatch):
    monkeypatch.setattr(processor, "apply_chat_template", lambda *_, **__: pytest.fail("the processor was reached"))
    with pytest.raises(QCompileError, match=rf"calibration\[0\]: .*{message}"):
        read_samples([item], processor, model)


def test_a_model_of_text_alone_refuses_pictures(processor, model):
    text_model = language_model(num_hidden_layers=1)
    for item in (expected(processor), asking({"type": "image", "image": PICTURE}), {"text": "a", "image": PICTURE}):
        with pytest.raises(QCompileError, match=r"calibration\[0\]: .*which this model does not take"):
            qcompile.compile(text_model, calibration=[item], tokenizer=tiny_tokenizer())
    assert read_samples([{"text": "a", "image": PICTURE}], tiny_tokenizer(), text_model, columns=["text"])[0].is_text
    with pytest.raises(QCompileError, match="pictures need a processor"):
        read_samples([PICTURE], tiny_tokenizer(), model)
