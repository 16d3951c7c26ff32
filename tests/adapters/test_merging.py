"""PEFT models and adapters' folders compile merged, as their bases do."""

import copy
import json

import pytest
import torch
import transformers
from adapters.lora import IDS, error, greedy, peft, saved, with_peft
from models import VOCABULARY, language_model, randomize
from tokenizer import tiny_tokenizer

import qcompile
from qcompile import QCompileError
from qcompile.cli import main
from qcompile.formats.pretrained.loading import load_pretrained, open_pretrained
from qcompile.formats.pretrained.merging import merged
from qcompile.frontend.deferred import Deferred
from qcompile.runtime.cpu import NativeSession

pytestmark = pytest.mark.filterwarnings("error::qcompile.errors.QCompileWarning", "ignore::UserWarning:peft")

SIZES = {"vocab_size": VOCABULARY, "hidden_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
TARGETS = {"target_modules": ["q_proj", "down_proj"]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    language_model(num_hidden_layers=1).save_pretrained(path := tmp_path_factory.mktemp("base"))
    tiny_tokenizer().save_pretrained(path)
    return path


@pytest.fixture(scope="module")
def base(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def test_a_peft_model_is_one_graph_with_the_native_step_and_is_not_changed(base):
    model = with_peft(base, task_type="CAUSAL_LM")
    before, modules = copy.deepcopy(model.state_dict()), list(model.modules())
    q, padding = qcompile.compile(model, "float"), (torch.arange(11) >= torch.tensor([[0], [4]])).long()
    settings = {"input_ids": IDS, "attention_mask": padding, "max_new_tokens": 6}
    assert torch.equal(q.generate(**settings), model.generate(**settings)) and greedy(q) != greedy(base)
    assert q._own is None and isinstance(q._engine.decoder.session(1), NativeSession)
    assert q.graph_module.code == qcompile.compile(base, "float").graph_module.code
    assert list(model.modules()) == modules and all(torch.equal(x, before[k]) for k, x in model.state_dict().items())


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(use_dora=True, **TARGETS),
        peft.LoraConfig(target_modules=["embed_tokens", "lm_head"], modules_to_save=["norm"]),
        peft.LoraConfig(modules_to_save=["lm_head"], **TARGETS),
        peft.LoraConfig(trainable_token_indices=[5, int(IDS[0, 0])], **TARGETS),
        peft.LoraConfig(init_lora_weights="pissa", **TARGETS),
        peft.IA3Config(feedforward_modules=["down_proj"], **TARGETS),
        peft.LoKrConfig(**TARGETS),
        peft.VeraConfig(r=4, **TARGETS),
    ],
    ids=["dora", "tied", "saved", "tokens", "pissa", "ia3", "lokr", "vera"],
)
def test_whatever_peft_can_merge_from_memory_and_from_its_folder(base, config, tmp_path):
    model = with_peft(base, config)
    assert error(base, model) > 1e-3
    for result in (merged(model)[0], open_pretrained(saved(model, tmp_path))):
        assert type(result) is type(base) and result.state_dict().keys() == base.state_dict().keys()
        assert error(result, model) < 1e-5
        head, table = result.lm_head.weight, result.model.embed_tokens.weight
        assert not result.config.tie_word_embeddings or torch.equal(head + 0, table + 0)


def test_only_the_adapters_that_run_are_merged(base, tmp_path):
    model, theirs = with_peft(base, modules_to_save=["lm_head"]), copy.deepcopy(base)
    with model.disable_adapter():
        assert error(merged(model)[0], base) < 1e-6
    theirs.load_adapter(str(saved(with_peft(base), tmp_path / "a")), "a")  # with no PeftModel around it
    theirs.load_adapter(str(saved(with_peft(base, seed=2), tmp_path / "b")), "b")
    theirs.set_adapter("a")
    assert error(merged(theirs)[0], theirs) < 1e-5 and not hasattr(merged(theirs)[0], "peft_config")
    model.merge_adapter()
    assert error(merged(model)[0], model) < 1e-5


@pytest.mark.parametrize(
    "config, why",
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PROMPT_TUNING is no change"),
        (peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[5], **TARGETS), "aLoRA"),
    ],
)
def test_an_adapter_that_cannot_be_merged_is_left_and_reported(base, config, why):
    result, (skip,) = merged(model := with_peft(base, config))
    assert result is model and why in skip.why


def test_the_command_streams_an_adapters_base_and_keeps_its_tokenizer(base, tmp_path, capsys):
    adapter = saved(model := with_peft(base, task_type="CAUSAL_LM"), tmp_path / "adapter")
    assert all(isinstance(x, Deferred) for x in open_pretrained(adapter).parameters() if x.ndim > 1)
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(adapter)
    flags = ["--scheme", "W8A16", "--calibration", "none", "--kernels", "reference", "--json"]
    with pytest.raises(SystemExit, match="0"):
        main(["quantize", str(adapter), "-o", str(tmp_path / "out"), *flags])
    assert json.loads(capsys.readouterr().out)["layers"][1]["name"] == "model.layers.0.self_attn.q_proj"
    q = qcompile.load(tmp_path / "out", kernels="reference")
    assert error(q, model) < 0.03 and q.tokenizer.chat_template == tokenizer.chat_template
    assert error(load_pretrained(q.name_or_path), model) < 1e-5  # which `qcompile eval` compares with


def test_a_folder_with_new_tokens_or_a_new_head(base, tmp_path):
    (grown := copy.deepcopy(base)).resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    model = with_peft(grown, modules_to_save=["embed_tokens", "lm_head"])
    assert error(open_pretrained(saved(model, tmp_path / "tokens")), model) < 1e-5

    randomize(transformers.BertForPreTraining(transformers.BertConfig(**SIZES))).save_pretrained(tmp_path / "bert")
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "bert", num_labels=3)
    model = with_peft(classifier, task_type="SEQ_CLS")
    assert error(open_pretrained(saved(model, tmp_path / "labels")), model) < 1e-5


def test_an_encoder_decoder(tmp_path):
    config = transformers.T5Config(vocab_size=VOCABULARY, d_model=32, d_ff=48, num_layers=1, decoder_start_token_id=0)
    randomize(transformers.T5ForConditionalGeneration(config)).save_pretrained(tmp_path / "t5")
    model = with_peft(transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "t5"), task_type="SEQ_2_SEQ_LM")
    for result in (merged(model)[0], open_pretrained(saved(model, tmp_path / "adapter"))):
        assert type(result) is transformers.T5ForConditionalGeneration and greedy(result) == greedy(model)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"hidden_size": 32}, "another model.*size mismatch"),
        ({"num_hidden_layers": 2}, "another model.*no place for"),
        (None, "does not name its base"),
    ],
)
def test_a_folder_whose_base_does_not_fit(folder, changes, message, tmp_path):
    other = language_model(**{"num_hidden_layers": 1} | (changes or {}))
    other.name_or_path = str(folder) if changes else ""
    with pytest.raises(QCompileError, match=message):
        qcompile.compile(saved(with_peft(other), tmp_path))
