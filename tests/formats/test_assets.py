"""The files beside a model's weights, from the source to the artifact."""

import json
import warnings

import pytest
import torch
import transformers
from checkpoints import saved, small_model
from PIL import Image
from safetensors.torch import save_model
from tokenizer import tiny_tokenizer
from tokenizers import Tokenizer

import qcompile
from qcompile.formats.assets import Assets
from qcompile.formats.pretrained import source_files
from qcompile.formats.pretrained.loading import assets_of
from qcompile.formats.pretrained.tensors import first_weights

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
    loaded = qcompile.load(tmp_path / "artifact", kernels="reference")._assets.processor()
    inputs = {"images": Image.effect_noise((20, 16), 50), "text": "<unk> is", "return_tensors": "pt"}
    torch.testing.assert_close(dict(loaded(**inputs)), dict(processor(**inputs)))
    assert loaded.chat_template == "own"


def test_a_processor_runs_no_code_of_its_folder(tmp_path):
    assert Assets.of(None, tiny_tokenizer()).processor() is None
    settings = {"processor_class": "Own", "auto_map": {"AutoProcessor": "own.Own"}}
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    with pytest.raises(qcompile.QCompileError, match="processor cannot be read"):
        Assets({"processor_config.json": json.dumps(settings).encode(), "own.py": code.encode()}).processor()
    assert not (tmp_path / "ran").exists()


def files_in(folder):
    return {x.relative_to(folder).as_posix(): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """As transformers 4 wrote a tokenizer, with what else such folders hold."""
    folder = saved(small_model(), tmp_path_factory.mktemp("source"))
    special = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    settings = special | {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "old", "add_bos_token": True}
    (folder / "chat_template.jinja").unlink()
    contents = {"tokenizer_config.json": json.dumps(settings), "special_tokens_map.json": json.dumps(special)}
    contents |= dict.fromkeys([*KEPT, *LEFT_OUT, ".git/config"], "{}")
    contents |= {"checkpoint-5/config.json": '{"model_type": "llama"}', "checkpoint-5/notes.txt": ""}
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content)
    (secret := tmp_path_factory.mktemp("elsewhere") / "secret").write_text("secret")
    (folder / ".env").write_text("secret")
    for link, target in zip(LINKS, (secret, secret, folder / ".env"), strict=True):
        (folder / link).symlink_to(target)
    return folder


KEPT = ["README.md", "LICENSE", "1_Pooling/config.json", "2_Dense/model.safetensors", "modeling_own.py"]
LEFT_OUT = ["training_args.bin", "onnx/model.onnx", "consolidated.safetensors", "report.json", "a/b/c", "\xe9.txt"]
LEFT_OUT += ["model_mtp.safetensors", "hf_token.txt", "train.py", "data/train.jsonl", "wandb_config.json"]
LINKS = ["LICENSE.txt", "merges.txt", "NOTICE"]
TOKENIZER = ["tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"]


@pytest.mark.parametrize("given", ["folder", "objects"])
def test_each_file_is_kept_or_named(given, source, tmp_path):
    model, tokenizer = source, None
    if given == "objects":
        model = transformers.AutoModelForCausalLM.from_pretrained(source)
        tokenizer = transformers.AutoTokenizer.from_pretrained(source)
        tokenizer(["to make calibration data"], truncation=True, max_length=4)
    qcompile.compile(model, tokenizer=tokenizer, **QUICK).save(tmp_path / "artifact")
    loaded = qcompile.load(tmp_path / "artifact", kernels="reference")
    loaded.export(tmp_path / "export", "awq")
    qcompile.load(tmp_path / "export", kernels="reference").export(tmp_path / "converted", "dense")
    expected = {name: (source / name).read_bytes() for name in KEPT + TOKENIZER}
    for place in ("artifact", "export", "converted"):
        found = files_in(tmp_path / place)
        if place != "artifact":  # an export's own card comes first
            assert expected["README.md"] in found["README.md"].partition(b"source's model card")[2]
            found["README.md"] = expected["README.md"]
        assert {name: found.get(name) for name in expected} == expected
        assert b"secret" not in found.values() and not any(name.startswith((".", "check", "onnx")) for name in found)
    named = " ".join(skip.what for skip in loaded.report.skipped if skip.why.startswith("left out"))
    assert all(name.removesuffix("/c") in named for name in [*LEFT_OUT, *LINKS, "checkpoint-5/"])
    assert not found.keys() & {*LEFT_OUT, *LINKS}


def test_files_over_the_limit_are_named(tmp_path, monkeypatch):
    monkeypatch.setattr(source_files, "_MAX_BYTES", 100)
    for name, size in (("tokenizer.json", 80), ("README.md", 30), ("LICENSE", 10)):
        (tmp_path / name).write_bytes(b"x" * size)
    found = source_files.folder_files(tmp_path)
    assert list(found.files) == ["LICENSE", "tokenizer.json"]
    assert [skip.what for skip in found.left_out] == ["the file README.md"]


def test_links_are_followed_into_the_hubs_cache_and_to_a_shared_tokenizer(tmp_path):
    (folder := tmp_path / "models--a--b/snapshots/c").mkdir(parents=True)
    (tmp_path / "models--a--b/blobs").mkdir()
    links = {"README.md": "models--a--b/blobs/0f", "vocab.txt": "vocab.txt", "LICENSE": "LICENSE"}
    for name, target in links.items():
        (tmp_path / target).write_text(target)
        (folder / name).symlink_to(tmp_path / target)
    assert source_files.folder_files(folder).files == {"README.md": b"models--a--b/blobs/0f", "vocab.txt": b"vocab.txt"}


def test_only_the_weights_that_were_read_go_unnamed(tmp_path):
    (model := small_model()).save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").exists() and not source_files.folder_files(tmp_path).left_out
    save_model(model, tmp_path / "model.safetensors")  # which transformers prefers
    assert "model-00001" in " ".join(skip.what for skip in source_files.folder_files(tmp_path).left_out)


def test_an_unrelated_safetensors_file_is_not_taken_for_the_weights_beside_a_pickle(tmp_path):
    (model := small_model()).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    save_model(torch.nn.Linear(2, 2), tmp_path / "head.safetensors")
    assets = assets_of(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), None, is_given=False)
    assert not assets.tensors and [skip.what for skip in assets.left_out] == ["the file head.safetensors"]
    assert first_weights(["pytorch_model.bin", "4bit.safetensors", "quantize_config.json"]) == "4bit.safetensors"
    assert first_weights(["qmodel.pt", "4bit.safetensors"]) == "4bit.safetensors"


CHANGES = {
    "padding token": lambda x: setattr(x, "pad_token", x.eos_token),
    "stop token": lambda x: setattr(x, "eos_token", "<unk>"),
    "template": lambda x: setattr(x, "chat_template", "new"),
    "added token": lambda x: x.add_special_tokens({"extra_special_tokens": ["<tool>"]}),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_the_tokenizer_is_kept_and_its_last_call_is_not(change, source):
    CHANGES[change](tokenizer := transformers.AutoTokenizer.from_pretrained(source))
    expected = tokenizer("a long <tool> text")["input_ids"]
    tokenizer("text", truncation=True, max_length=3, padding="max_length" if tokenizer.pad_token else False)
    assets = assets_of(small_model(), tokenizer, is_given=True)
    assert Tokenizer.from_buffer(assets.files["tokenizer.json"]).encode("a long <tool> text").ids == expected
    loaded = assets.tokenizer()
    assert (loaded.special_tokens_map, loaded.chat_template) == (tokenizer.special_tokens_map, tokenizer.chat_template)
    # The source's files, whose copies of a setting agree.
    assert assets.json("special_tokens_map.json") == tokenizer.special_tokens_map
    assert assets.json("tokenizer_config.json")["chat_template"] == tokenizer.chat_template


def test_a_tokenizer_with_no_files_replaces_the_sources_and_keeps_no_truncation(source):
    (tokenizer := tiny_tokenizer())(["a", "text"], truncation=True, max_length=3, padding=True)
    files = assets_of(transformers.AutoModelForCausalLM.from_pretrained(source), tokenizer, is_given=True).files
    core = Tokenizer.from_buffer(files["tokenizer.json"])
    assert core.truncation is None and core.padding is None and "special_tokens_map.json" not in files
    assert tokenizer.backend_tokenizer.truncation["max_length"] == 3


def test_a_tokenizer_whose_class_follows_from_the_model_type_opens_from_the_artifact(tmp_path):
    small_model("gpt2", n_layer=1).save_pretrained(tmp_path / "source")
    (tmp_path / "source" / "vocab.json").write_text(json.dumps({"a": 0, "b": 1, "ab": 2, "<|endoftext|>": 3}))
    (tmp_path / "source" / "merges.txt").write_text("#version: 0.2\na b\n")
    (tmp_path / "source" / "tokenizer_config.json").write_text("{}")
    qcompile.compile(tmp_path / "source", **QUICK).save(tmp_path / "artifact")
    loaded = transformers.AutoTokenizer.from_pretrained(tmp_path / "artifact")
    assert (loaded.encode("aba"), loaded.eos_token_id) == ([2, 0], 3)


def test_the_users_own_card_and_licence_survive_and_break_no_checksum(source, tmp_path):
    (model := qcompile.compile(source, **QUICK)).save(tmp_path)
    with warnings.catch_warnings(action="error"):
        model.save(tmp_path)
    (tmp_path / "README.md").write_text("edited")
    assert qcompile.load(tmp_path, kernels="reference")._assets.files["README.md"] == b"edited"
    qcompile.compile(small_model(), **QUICK).save(tmp_path)
    (tmp_path / "LICENSE").write_text("mine")
    with pytest.warns(qcompile.QCompileWarning, match="keeps its own version of the files LICENSE, README.md"):
        model.save(tmp_path)
    assert [(tmp_path / name).read_text() for name in ("README.md", "LICENSE")] == ["edited", "mine"]
