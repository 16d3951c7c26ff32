"""A GGUF file's tokenizer: its metadata, and where llama.cpp is installed, what that makes of it."""

import itertools
import json
import random
import re
import shutil
import subprocess

import gguf
import jinja2
import pytest
import transformers
from checkpoints import small_model
from tokenizer import tiny_tokenizer
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers, processors, trainers
from tokenizers.models import BPE
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS

import qcompile
from qcompile import QCompileError
from qcompile.formats.assets import Assets
from qcompile.formats.external.gguf.file import open_gguf
from qcompile.formats.external.gguf.tokenizer import with_a_stop, with_vocabulary
from qcompile.formats.external.gguf.vocabulary import Vocabulary
from qcompile.pipeline import job

TEXT = "In 2024,  12345 McDonald's iPhones weren't sold:\n\n  a/b.\n/c na\xefve  3 \xbd"
SPECIAL = ["<s>", "<end>", "<stop1>", "<stop2>", "<stop3>", "<|im_end|>"]
SIZE = 384
QUICK = {"method": "rtn", "rotate": (), "kernels": "reference"}


def trained(split, *, bos=False, whole_words=False, normalizer=None):
    """Its merges cross every boundary that some split makes, so that a wrong split shows."""
    core = Tokenizer(BPE(ignore_merges=whole_words))
    core.pre_tokenizer = uncut = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([TEXT], trainer)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    own = {"gpt-2": [words], "smollm": [pre_tokenizers.Digits(individual_digits=True), words]}
    threes = pre_tokenizers.Split(Regex("[0-9][0-9][0-9]"), "isolated")
    own["falcon"] = [pre_tokenizers.Punctuation("contiguous"), words, pre_tokenizers.Digits(), threes]
    cut = pre_tokenizers.Split(Regex(GGUF_PRE_TOKENIZER_SPLITS.get(split, split)), "isolated")
    core.pre_tokenizer, core.normalizer = pre_tokenizers.Sequence(own.get(split, [cut, uncut])), normalizer
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", bos_token="<s>" if bos else None
    )


def assets(tokenizer, stops=1):
    config = transformers.LlamaConfig(vocab_size=SIZE, bos_token_id=0)
    files = {"config.json": config.to_json_string(), "generation_config.json": json.dumps({"eos_token_id": stops})}
    return Assets.of(None, tokenizer).updated({name: x.encode() for name, x in files.items()})


def written(assets, path):
    writer = gguf.GGUFWriter(path, "llama")
    Vocabulary.of(assets).write(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return fields_of(path)


def fields_of(path):
    return {name.removeprefix("tokenizer.ggml."): x.contents() for name, x in gguf.GGUFReader(path).fields.items()}


def read_back(metadata, model_type="qwen2"):
    """transformers would put Qwen's own steps into a tokenizer of that model type."""
    config = Assets({"config.json": json.dumps({"model_type": model_type, "vocab_size": SIZE}).encode()})
    return with_vocabulary(config, metadata, builds_tokenizer=True)


def assert_llama_cpp_agrees(path, ids, stops=None):
    if shutil.which("llama-tokenize"):
        command = ["llama-tokenize", "-m", path, "--stdin", "--no-escape", "--ids"]
        result = subprocess.run(command, input=TEXT.encode(), capture_output=True, check=True)
        assert json.loads(result.stdout) == ids
        assert not stops or set(map(int, re.findall(rb"EOG token += (\d+)", result.stderr))) == stops


@pytest.mark.parametrize("split", ["gpt-2", "smollm", "llama-bpe", "qwen2", "qwen35", "tekken", "gpt-4o", "falcon"])
def test_each_split_has_its_name_and_is_read_back(split, tmp_path):
    tokenizer = trained(split, bos=split in ("llama-bpe", "smollm"), normalizer=normalizers.NFC())
    fields = written(assets(tokenizer), tmp_path / "file")
    assert (fields["pre"], fields["add_bos_token"]) == (split, split in ("llama-bpe", "smollm"))
    assert fields["bos_token_id"] == 0  # the config's, where the tokenizer has none, as in Qwen
    text = TEXT.removesuffix("\xbd") + "<s> 7<end>"  # Falcon's own steps take a byte of the fraction for a digit
    back = read_back(open_gguf(tmp_path / "file").metadata).tokenizer()
    assert back.encode(text) == tokenizer.encode(text) and back.decode(back.encode(TEXT), True) == TEXT
    if split != "falcon":  # these merges cross cuts that Falcon's do not
        assert_llama_cpp_agrees(tmp_path / "file", tokenizer.encode(TEXT))


def metadata_of(tokens, kinds=None, **fields):
    fields |= {"tokens": tokens, "token_type": [(kinds or {}).get(x, 1) for x in tokens]}
    return {f"tokenizer.ggml.{key}": x for key, x in fields.items()}


def merged_by_score(text, scores):
    """SentencePiece's definition: join the neighbours that make the best token, until none do."""
    pieces = list(text)
    while pairs := [(scores[x], -i) for i in range(len(pieces) - 1) if (x := pieces[i] + pieces[i + 1]) in scores]:
        first = -max(pairs)[1]
        pieces[first : first + 2] = [pieces[first] + pieces[first + 1]]
    return pieces


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes(tmp_path):
    chance = random.Random(0)
    words = ["".join(x) for size in (1, 2, 3) for x in itertools.product("ab\u2581", repeat=size)]
    scores = {word: -chance.random() for word in words if len(word) == 1 or chance.random() < 0.7}
    kinds = {"<unk>": 2, "<s>": 3, "</s>": 3, "<|endoftext|>": 3} | {f"<0x{byte:02X}>": 6 for byte in range(256)}
    tokens = [*kinds, *scores]
    metadata = metadata_of(tokens, kinds, model="llama", scores=[scores.get(x, 0.0) for x in tokens])
    tokenizer = read_back(metadata).tokenizer()
    for text in ("".join(chance.choices("ab ", k=12)) for _ in range(100)):
        assert tokenizer.tokenize(text) == merged_by_score(f" {text}".replace(" ", "\u2581"), scores)
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("\xe9")) == ["<s>", "\u2581", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(tokenizer.encode(TEXT), True) == TEXT

    stripping = read_back(metadata | {"general.name": "Phi3"}).tokenizer()
    assert stripping.encode("</s>\n a") == tokenizer.encode("</s>a") != tokenizer.encode("</s>\n a")
    assert [Vocabulary.of(assets(x)).strips_spaces for x in (stripping, tokenizer)] == [True, False]
    tokenizer.add_tokens([AddedToken(run := next(x for x in scores if "\u2581" in x[1:]), normalized=False)])
    fields = written(assets(tokenizer), tmp_path / "file")
    assert fields["token_type"][tokens.index(run)] == gguf.TokenType.NORMAL  # or llama.cpp would print the sign
    back = read_back(open_gguf(tmp_path / "file").metadata).tokenizer()
    assert back.encode(TEXT + "abba b") == tokenizer.encode(TEXT + "abba b")


def test_every_stop_and_template_is_read():
    tokens = ["a", "<end>", "<turn>", "<|im_end|>", "<|end|>", "<|call|>", "<fim_pad>", "<more>", "<think>", "[PAD9]"]
    kinds = dict.fromkeys(tokens[1:3], 3) | {"<think>": 4, "[PAD9]": 5}
    ids = {"eos_token_id": 1, "eot_token_id": 2, "bos_token_id": 2, "eos_token_ids": [1, 7, 99]}
    metadata = metadata_of(tokens, kinds, model="gpt2", pre="llama-bpe", merges=[], **ids)
    templates = {
        "tokenizer.chat_template": "{{ eos_token }}a",
        "tokenizer.chat_template.bad": "{{ ''.__class__.mro() }}",
    }
    tokenizer = (found := read_back(metadata | templates)).tokenizer()
    assert found.json("generation_config.json")["eos_token_id"] == [1, 2, 7, 3, 5, 6]
    assert tokenizer.encode("a<think><|im_end|>") == [2, 0, 8, 3] and len(tokenizer) == 9
    assert tokenizer.decode([2, 0, 8, 3], True) == "a<think>"
    chat = [{"role": "user", "content": "a"}]
    assert tokenizer.apply_chat_template(chat, tokenize=False) == "<end>a"
    with pytest.raises(jinja2.exceptions.SecurityError):
        tokenizer.apply_chat_template(chat, chat_template="bad")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"pre": "future"}, "in the way 'future', which is not known"),
        ({"model": "rwkv"}, "of the kind 'rwkv'"),
        ({"merges": [1]}, "merges"),
        ({"merges": None}, "no merges"),
        ({"tokens": []}, "lists 0 tokens"),
        ({"tokens": list(map(str, range(SIZE + 1)))}, f"table has {SIZE} rows"),
        ({"model": "gemma4", "metaspace.prepend_scheme": "first"}, "prepend_scheme is 'first'"),
        ({"scores": [0.0]}, "more tokens than types or scores"),
    ],
)
def test_an_unknown_tokenizer_is_left_out_and_never_guessed(fields, cause):
    with pytest.warns(qcompile.QCompileWarning, match=f"{cause}.*tokenizer="):
        found = read_back(metadata_of(**{"tokens": ["a", "b"], "model": "gpt2", "pre": "gpt-2", "merges": []} | fields))
    assert found.tokenizer() is None and found.left_out


def test_the_stops_of_a_file_with_few_keys():
    def stops(assets):
        return assets.json("generation_config.json")["eos_token_id"]

    bare = read_back(metadata_of([*"abcdefghijk,", "<|endoftext|>"], model="gpt2", pre="gpt-2", merges=[]))
    assert stops(bare) == [12] and stops(read_back({"tokenizer.ggml.eos_token_id": 7})) == [7]
    given = Assets.of(None, tokenizer := trained("gpt-2")).files
    assert stops(with_a_stop(read_back({}).updated(given))) == [tokenizer.eos_token_id]
    assert stops(with_a_stop(bare.updated(given))) == [12]


def test_a_token_that_no_merge_makes_decides_between_names(tmp_path):
    def unmerged(split, whole_words):
        found = assets(trained(split, whole_words=whole_words))
        core = found.json("tokenizer.json")
        core["model"]["vocab"]["\u0120sold"] = SIZE - 1
        core["model"]["merges"] = []
        return found.updated({"tokenizer.json": json.dumps(core).encode()})

    assert [Vocabulary.of(unmerged("llama-bpe", x)).split for x in (True, False)] == ["llama-bpe", "smaug-bpe"]
    with pytest.raises(QCompileError, match="ignore_merges=True"):
        Vocabulary.of(unmerged("qwen2", True))


def test_an_export_splits_and_stops_as_its_source_does(tmp_path):
    """GPT2Tokenizer, which SmolLM2 names, drops the step for digits from the file that it loads."""
    model, tokenizer = small_model(vocab_size=SIZE), trained("smollm")
    model.generation_config.update(eos_token_id=[5, 2, 1, 3], do_sample=True, temperature=0.5, top_k=7)
    model.save_pretrained(source := tmp_path / "source")
    tokenizer.save_pretrained(source)
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<end>")
    (source / "tokenizer_config.json").write_text(json.dumps(names | {"tokenizer_class": "GPT2Tokenizer"}))
    (given := transformers.AutoTokenizer.from_pretrained(source)).pad_token = "<end>"
    qcompile.compile(source, tokenizer=given, target="gguf", **QUICK).export(path := tmp_path / "file.gguf", "gguf")
    fields = fields_of(path)
    assert [fields[f"{name}_token_id"] for name in ("eos", "eot", "eom")] == [1, 2, 3]  # 5 is known by its text
    assert (fields["pre"], fields["eos_token_ids"]) == ("smollm", [1, 2, 3, 5])
    assert (fields["general.sampling.temp"], fields["general.sampling.top_k"]) == (0.5, 7)
    assert_llama_cpp_agrees(path, tokenizer.encode(TEXT), {1, 2, 3, 5})

    loaded = qcompile.load(path, kernels="reference")
    assert loaded.tokenizer.encode(TEXT) == tokenizer.encode(TEXT)
    assert loaded.generation_config.eos_token_id == [1, 2, 3, 5]
    (other := trained("qwen2")).chat_template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    qcompile.load(path, tokenizer=other, kernels="reference").export(tmp_path / "folder", "gguf")
    assert fields_of(tmp_path / "folder" / "model.gguf")["pre"] == "qwen2"
    assert '"<end>"' in (tmp_path / "folder" / "Modelfile").read_text()


@pytest.mark.parametrize(
    ("settings", "stops", "cause"),
    [
        ({"split": r"\w+"}, 1, "splits a text in a way"),
        ({"split": "gpt-2", "normalizer": normalizers.Lowercase()}, 1, "applies Lowercase"),
        ({"split": "gpt-2"}, [2, 3, 4], "would not stop at '<stop3>'"),
    ],
)
def test_what_llama_cpp_would_do_otherwise_is_refused(settings, stops, cause):
    with pytest.raises(QCompileError, match=cause):
        Vocabulary.of(assets(trained(**settings), stops))


def test_the_refusal_comes_before_calibration(monkeypatch):
    monkeypatch.delattr(job, "make_batches")
    with pytest.raises(QCompileError, match=r"could not chat.*WordLevel"):
        qcompile.compile(small_model(), tokenizer=tiny_tokenizer(), target="gguf", calibration=["text"])
