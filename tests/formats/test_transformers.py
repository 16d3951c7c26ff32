"""A compiled model among transformers' auto classes and pipelines, and under lm-eval."""

import json
import subprocess
import sys

import pytest
import torch
import transformers
from checkpoints import small_model
from models import tokens
from tokenizer import tiny_tokenizer

import qcompile

IDS = tokens()


@pytest.fixture(scope="module")
def original():
    return small_model()


@pytest.fixture(scope="module")
def folder(original, tmp_path_factory):
    """Nothing is quantized, so that the original model says what is right."""
    model = qcompile.compile(original, "float", tokenizer=tiny_tokenizer(), kernels="reference")
    model.save(folder := tmp_path_factory.mktemp("artifact"))
    return folder


def test_from_pretrained(folder, original):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float16", device_map="cpu")
    assert isinstance(model, qcompile.CompiledModel) and model.config.model_type == "llama"
    torch.testing.assert_close(model(IDS).logits, original(IDS).logits.half(), atol=5e-3, rtol=5e-3)
    with pytest.raises(qcompile.QCompileError, match="'rope_theta'"):
        transformers.AutoModelForCausalLM.from_pretrained(folder, rope_theta=1.0)


def test_from_pretrained_fails_until_qcompile_is_imported(folder):
    """The import comes before the auto classes' own here, and after it in the test above."""
    script = """
import sys, transformers
try:
    transformers.AutoConfig.from_pretrained(sys.argv[1])
except ValueError as error:
    print("qcompile" in str(error))
import qcompile
assert "transformers.models.auto.modeling_auto" not in sys.modules
print(type(transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], kernels="reference")).__name__)
"""
    result = subprocess.run([sys.executable, "-c", script, folder], capture_output=True, text=True)
    assert result.stdout.split() == ["True", "CompiledModel"], result.stderr[-2000:]
    with pytest.raises(OSError, match=r"model\.safetensors"):
        transformers.LlamaForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize("step", [1, -1])
def test_save_pretrained_beside_a_tokenizer_in_either_order(step, folder, tmp_path):
    model, tokenizer = qcompile.load(folder, kernels="reference"), tiny_tokenizer()
    model.generation_config.max_new_tokens, tokenizer.chat_template = 2, "changed"
    for part in [model, tokenizer][::step]:
        part.save_pretrained(tmp_path)
    loaded = qcompile.load(tmp_path, kernels="reference")
    assert loaded.tokenizer.chat_template == "changed"
    assert torch.equal(loaded.generate(IDS), model.generate(IDS)) and loaded.generate(IDS).shape[1] == IDS.shape[1] + 2


def test_pipeline(folder, original):
    prompts, settings = ["Once", "upon a time"], {"max_new_tokens": 6, "do_sample": False}
    expected = transformers.pipeline("text-generation", original, tokenizer=tiny_tokenizer())(prompts, **settings)
    by_name = transformers.pipeline("text-generation", str(folder))
    assert by_name(prompts, **settings) == expected and "CompiledModel" in repr(by_name)
    given = transformers.pipeline("text-generation", qcompile.load(folder), tokenizer=tiny_tokenizer())
    assert given(prompts, batch_size=2, **settings) == expected


def test_lm_eval(folder, original, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    rows = [{"text": f"{n} + {n} =", "choices": [str(2 * n), str(3 * n + 1)], "label": 0} for n in range(4)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"data_files": {"test": str(tmp_path / "sums.jsonl")}, "cache_dir": str(tmp_path)}
    common = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "doc_to_text": "text"}
    choose = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "label"}
    write = {"output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
    write["generation_kwargs"] = {"until": ["\n"], "max_gen_toks": 4, "do_sample": False}

    def responses(pretrained, **settings):
        tasks = [common | choose | {"task": "choose"}, common | write | {"task": "write"}]
        model = HFLM(pretrained, batch_size=2, device="cpu", **settings)
        manager = TaskManager(include_defaults=False)
        samples = lm_eval.simple_evaluate(model, tasks=tasks, task_manager=manager, bootstrap_iters=0)["samples"]
        return [x[0] for row in samples["choose"] for x in row["filtered_resps"]], [
            x["resps"] for x in samples["write"]
        ]

    scores, texts = responses(original, tokenizer=tiny_tokenizer())
    for ours in (responses(str(folder)), responses(qcompile.load(folder), tokenizer=tiny_tokenizer())):
        assert ours == (pytest.approx(scores, rel=1e-3), texts)
