"""The files beside a model's weights, from the source to the artifact."""

import json

import pytest
import torch
import transformers
from checkpoints import small_model
from PIL import Image
from tokenizer import tiny_tokenizer

import qcompile
from qcompile.companions import Companions

QUICK = {"method": "rtn", "rotate": (), "kernels": "reference"}


def tiny_processor():
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size=12, image_mean=[0.1, 0.2, 0.3])
    return transformers.LlavaProcessor(pictures, tiny_tokenizer(), 4, image_token="<unk>", chat_template="own")


@pytest.mark.parametrize("given", ["beside the model", "as tokenizer"])
def test_the_processor_is_kept(given, tmp_path):
    (model := small_model()).save_pretrained(tmp_path / "source")
    processor, settings = tiny_processor(), QUICK | {"calibration": ["some text"]}
    if given == "as tokenizer":
        compiled = qcompile.compile(model, tokenizer=processor, **settings)
    else:
        processor.save_pretrained(tmp_path / "source")
        compiled = qcompile.compile(tmp_path / "source", **settings)
    compiled.save(tmp_path / "artifact")
    loaded = qcompile.load(tmp_path / "artifact", kernels="reference").companions.processor()
    inputs = {"images": Image.effect_noise((20, 16), 50), "text": "<unk> is", "return_tensors": "pt"}
    torch.testing.assert_close(dict(loaded(**inputs)), dict(processor(**inputs)))
    assert loaded.chat_template == "own"


def test_a_processor_runs_no_code_of_its_folder(tmp_path):
    assert Companions.of(None, tiny_tokenizer()).processor() is None
    settings = {"processor_class": "Own", "auto_map": {"AutoProcessor": "own.Own"}}
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    with pytest.raises(qcompile.QCompileError, match="processor cannot be read"):
        Companions({"processor_config.json": json.dumps(settings).encode(), "own.py": code.encode()}).processor()
    assert not (tmp_path / "ran").exists()
