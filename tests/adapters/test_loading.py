"""`load_adapter` and the methods beside it, against PEFT on the float model."""

import copy
import json
import shutil
import sys

import pytest
import torch
import transformers
from adapters.lora import IDS, error, greedy, saved, with_peft
from checkpoints import small_model
from gpu.devices import real_or_simulated
from models import VOCABULARY, language_model, randomize, relative_error, tokens
from safetensors.torch import load_file, save_file
from sessions import assert_drafts_change_nothing
from tokenizer import tiny_tokenizer
from torch import nn
from vision import PICTURE, llava, llava_processor

import qcompile
import qcompile.api
from qcompile import QCompileError
from qcompile.cli import main
from qcompile.errors import QCompileWarning
from qcompile.ir.nodes import layers_of, map_operand
from qcompile.runtime.cpu import NativeSession

pytestmark = pytest.mark.filterwarnings("error::qcompile.errors.QCompileWarning")

DATA = [tokens(4, 32, seed) for seed in (3, 4)]
FOLDED = {"rotate": ["R1", "R2", "R3", "R4"], "method": "awq", "calibration": DATA}
PLAIN = {"kernels": "reference"}


@pytest.fixture(scope="module")
def base():
    return language_model(num_hidden_layers=1)


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """Two PEFT models with their folders."""
    models = with_peft(base), with_peft(base, seed=2, r=3, target_modules=["v_proj", "up_proj"])
    return [(model, saved(model, tmp_path_factory.mktemp("adapter"))) for model in models]


@pytest.fixture(scope="module")
def shared(base):
    return qcompile.compile(base, "float", **FOLDED)


@pytest.fixture
def q(shared):
    return copy.deepcopy(shared)


def reloaded(q, folder, **settings):
    q.save(folder)
    return qcompile.load(folder, **settings)


def test_it_runs_in_the_native_step_on_the_bases_own_weights(q, base, tuned, monkeypatch, steps):
    (model, folder), before = tuned[0], {x.data_ptr() for x in q.buffers()}
    assert error(q, model) > 0.1
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        q.load_adapter(folder)
    assert error(q, model) < 1e-5 and greedy(q) == greedy(model) != greedy(base)
    assert isinstance(q._engine.decoder.session(1), NativeSession)
    assert before < {x.data_ptr() for x in q.buffers()}
    assert_drafts_change_nothing(q, steps, input_ids=tokens(1, 5))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:`lora_bias=True`")
@pytest.mark.parametrize(
    "family, rotate, settings",
    [
        ("gpt2", ["R1", "R2", "R4"], {"lora_bias": True, "use_rslora": True}),  # shifts, Conv1D and a fused qkv
        ("gpt_neox", ["R2", "online"], {"rank_pattern": {"dense": 7}, "alpha_pattern": {r"0\.mlp\..*4h": 20}}),
    ],
)
def test_it_follows_each_change_of_basis_after_saving(family, rotate, settings, tmp_path):
    base = language_model(family, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 1})
    model, q = with_peft(base, **settings), qcompile.compile(base, "float", **FOLDED | PLAIN | {"rotate": rotate})
    assert all(q.report.rotations[name] for name in rotate) and q.report.scaled_spaces
    q = reloaded(q, tmp_path / "base", **PLAIN)
    q.load_adapter(saved(model, tmp_path / "adapter"))
    assert error(q, model) < 1e-5


@pytest.mark.parametrize(
    "scheme, settings",
    [
        (qcompile.Scheme(8, 16), {"method": "gptq", "act_order": "group", "rotate": ()}),
        ("W8A8", {"method": "rtn", "rotate": ["R1", "R2"], "learn": ["rotations", "scales"], **PLAIN}),
    ],
)
def test_a_quantized_base_stays_as_near_as_it_was(base, tuned, scheme, settings, tmp_path, monkeypatch):
    monkeypatch.setattr("qcompile.pipeline.learned_rotations._STEPS", 4)
    monkeypatch.setattr("qcompile.passes.learn_scales._STEPS", 2)
    q = qcompile.compile(base, scheme, calibration=[tokens(4, 32, seed) for seed in range(6)], **settings)
    assert "learn" in settings or (q.report.permutations["folded"] and q.report.permutations["fused"])
    (model, folder), alone = tuned[0], error(q, base)
    q.load_adapter(folder)
    assert error(q, model) < 2 * alone < 0.1
    assert torch.equal(reloaded(q, tmp_path, kernels=settings.get("kernels", "auto"))(IDS).logits, q(IDS).logits)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding", "ignore:Model has `tie_word", "ignore:Model with `tie")
@pytest.mark.parametrize("settings", [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}])
def test_a_tied_head_can_be_adapted_or_replaced(q, base, settings, tmp_path):
    q.load_adapter(saved(model := with_peft(base, **settings), tmp_path))
    assert error(q, model) < 1e-5 and greedy(q) == greedy(model)


def test_an_encoders_classifier_is_replaced(tmp_path):
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    base = randomize(
        transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=VOCABULARY, **sizes))
    )
    model, q = with_peft(base, task_type="SEQ_CLS"), qcompile.compile(base, "W8A16", rotate="online", **PLAIN)
    q.load_adapter(saved(model, tmp_path))
    assert error(q, model) < 0.03 and error(base, model) > 0.3


@pytest.mark.filterwarnings("ignore:Adapter .* was active", "ignore:Already found a `peft_config`")
def test_each_method_does_what_transformers_does(q, base, tuned):
    theirs, ((_, a), (_, b)) = copy.deepcopy(base), tuned
    calls = [("load_adapter", str(a), "a"), ("load_adapter", str(b), "b"), ("set_adapter", "a"), ("disable_adapters",)]
    calls += [("enable_adapters",), ("set_adapter", ["a", "b"]), ("set_adapter", "b"), ("delete_adapter", "b")]
    for name, *arguments in calls:
        for model in (q, theirs):
            getattr(model, name)(*arguments)
        assert q.active_adapters() == theirs.active_adapters() and error(q, theirs.eval()) < 1e-5, name
    q.disable_adapters(), theirs.disable_adapters(), theirs.set_adapter("a")
    with pytest.warns(QCompileWarning, match="enable_adapters"):
        q.set_adapter("a")
    with pytest.warns(QCompileWarning, match="enable_adapters"):
        q.load_adapter(b, "b")
    assert error(q, theirs) < 1e-5
    q.delete_adapter(["a", "b"])
    assert error(q, base) < 1e-5 and len(q._prepared) == 1


def test_copies_choose_for_themselves_and_a_switch_reuses_its_engine(q, tuned):
    q.load_adapter(tuned[0][1], "a")
    first = q._engine
    q.load_adapter(tuned[1][1], "b")
    (twin := copy.deepcopy(q)).set_adapter("a")
    assert twin._engine is first and error(twin, tuned[0][0]) < 1e-5 and error(q, tuned[1][0]) < 1e-5
    q.load_adapter(tuned[0][1], "b", hotswap=True)
    assert error(q, tuned[0][0]) < 1e-5


def test_a_text_keeps_the_adapter_that_it_started_with(q, tuned):
    def switch(*_, **__):
        q.load_adapter(tuned[1][1], hotswap=True)
        return torch.zeros(len(IDS), dtype=torch.bool)

    q.load_adapter(tuned[0][1])
    assert q.generate(IDS, max_new_tokens=6, stopping_criteria=[switch]).tolist() == greedy(tuned[0][0])
    assert greedy(q) == greedy(tuned[1][0]) != greedy(tuned[0][0])


@pytest.mark.filterwarnings("ignore:Setting `save_embedding", "ignore:Model has `tie_word", "ignore:Model with `tie")
def test_two_active_adapters_cannot_replace_one_layer(q, base, tuned, tmp_path):
    q.load_adapter(saved(with_peft(base, modules_to_save=["lm_head"]), tmp_path), "a")
    q.load_adapter(tuned[1][1], "b")
    q.set_adapter(["a", "b"])
    before = q(IDS).logits
    with pytest.raises(QCompileError, match="would replace lm_head"):
        q.load_adapter(tmp_path, "b", hotswap=True)
    assert q.active_adapters() == ["a", "b"] and torch.equal(q(IDS).logits, before)


def test_pictures_with_an_adapter_of_the_whole_model_or_of_its_language_model(tmp_path):
    base, call = llava(width=64), llava_processor()(images=PICTURE, text="<image>What?", return_tensors="pt")
    q, whole = qcompile.compile(base, "float", **PLAIN), with_peft(base)
    text = transformers.AutoModelForCausalLM.from_config(base.config.text_config)
    text.model = base.model.language_model
    text, inside = with_peft(text, seed=2), copy.deepcopy(base)
    inside.model.language_model = text.base_model.model.model

    def logits(model):
        result = model.generate(**call, max_new_tokens=3, return_dict_in_generate=True, output_logits=True)
        return torch.stack(result.logits)

    for name, model, expected in (("whole", whole, whole), ("text", text, inside)):
        q.load_adapter(saved(model, tmp_path / name), name)
        assert relative_error(logits(q), logits(expected)) < 1e-4 and relative_error(logits(base), logits(q)) > 0.1


def test_save_keeps_adapters_and_export_refuses_them(q, base, tuned, tmp_path):
    for name, (_, folder) in zip("ab", tuned, strict=True):
        q.load_adapter(folder, name)
    q.set_adapter("a"), q.disable_adapters()
    loaded = reloaded(q, tmp_path / "saved")
    assert error(loaded, base) < 1e-5
    loaded.enable_adapters()
    assert loaded.active_adapters() == ["a"] and error(loaded, tuned[0][0]) < 1e-5
    with pytest.raises(QCompileError, match="cannot hold the adapters a, b"):
        q.export(tmp_path / "dense", "dense")
    with pytest.raises(QCompileError, match="cannot hold the adapters a, b"):
        qcompile.api.convert(tmp_path / "saved", tmp_path / "dense", "dense", tensor_parallel=1, allow=())


def test_another_tools_checkpoint_with_its_own_order_and_transform(tmp_path):
    base, settings = small_model(), {"method": "gptq", "act_order": "group", "rotate": "R4", "calibration": DATA}
    q = qcompile.compile(base, qcompile.Scheme(8, 32, head_bits=16), **settings, **PLAIN)
    with pytest.warns(QCompileWarning, match="right only for a reader"):
        q.export(tmp_path / "base", "compressed-tensors", allow=["g_idx", "hadamard"])
    q = qcompile.load(tmp_path / "base", **PLAIN)
    q.load_adapter(saved(model := with_peft(base), tmp_path / "adapter"))
    assert error(q, model) < 0.03 and error(base, model) > 0.3


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24))
        self.lone, self.head = nn.Linear(24, 24), nn.Linear(24, 3)

    def forward(self, x):
        x = self.block(x)
        return self.head(self.lone(x) if x.sum() > -1e9 else x)


def test_a_model_that_runs_its_own_code(tmp_path):
    base, x = randomize(Branching()), torch.randn(5, 24)
    model = with_peft(base, target_modules=["0", "2", "lone"], modules_to_save=["head"])
    with pytest.warns(QCompileWarning, match="its own code"):
        q = qcompile.compile(base, "W8A16", (x,), rotate="online", ignore="lone", **PLAIN)
    assert q._own.parts
    q.load_adapter(saved(model, tmp_path / "adapter"))
    for candidate in (q, copy.deepcopy(q), reloaded(q, tmp_path / "saved", model=Branching(), **PLAIN)):
        assert relative_error(candidate(x), model(x).detach()) < 0.03
        assert relative_error(candidate.block[0](x), model.block[0](x).detach()) < 0.03  # outside the part's graph
        candidate = copy.deepcopy(candidate) if candidate is q else candidate
        candidate.disable_adapters()
        assert relative_error(candidate(x), base(x).detach()) < 0.03


class Late(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(24, 24), nn.Linear(24, 24)

    def forward(self, x):
        x = x + self.first(x).relu()
        return (x + self.second(x)).relu()


def test_a_residual_on_either_side_of_an_activation(tmp_path):
    base, x = randomize(Late()), torch.randn(5, 24)
    model, q = with_peft(base, target_modules=["first", "second"]), qcompile.compile(base, "float", (x,), **PLAIN)
    q.load_adapter(saved(model, tmp_path))
    assert len(q._bound.kernel_calls) == 2 and relative_error(q(x), model(x).detach()) < 1e-5


def test_the_command_and_the_auto_classes_put_an_adapter_on_an_artifact(shared, tuned, tmp_path, capsys):
    (model, folder), artifact = tuned[0], tmp_path / "artifact"
    shared.save(artifact), tiny_tokenizer().save_pretrained(artifact)
    with pytest.raises(SystemExit, match="0"):
        main(["generate", str(artifact), "abc", "--raw", "-n", "6", "--json", "--adapter", str(folder)])
    expected = greedy(model, tiny_tokenizer()("abc", return_tensors="pt").input_ids)[0]
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected[-6:]
    named = edited(folder, tmp_path / "adapter", base_model_name_or_path=str(artifact))
    assert error(transformers.AutoModelForCausalLM.from_pretrained(named), model) < 1e-5


def test_latent_attention_gets_its_linear_back(tmp_path):
    base = language_model("deepseek_v3", num_hidden_layers=1)
    model, q = with_peft(base, target_modules=["kv_b_proj", "q_a_proj"]), qcompile.compile(base, "float", **PLAIN)
    weights = {name: call.weight0.data_ptr() for name, call in q._bound.calls.items()}
    with pytest.warns(QCompileWarning, match="absorbing the layer .*kv_b_proj"):
        q.load_adapter(saved(model, tmp_path))
    assert error(q, model) < 1e-5 and greedy(q) == greedy(model)
    assert all(q._bound.calls[name].weight0.data_ptr() == x for name, x in weights.items() if "kv_b" not in name)


def test_under_a_cuda_graph(base, tuned):
    with real_or_simulated() as gpu:
        q = qcompile.compile(base, "float", **FOLDED)
        q.load_adapter(tuned[0][1])
        ids, settings = IDS[:1, :3], {"max_new_tokens": 4, "eos_token_id": None}
        assert (
            q.cuda().generate(ids.cuda(), **settings).tolist()
            == tuned[0][0].generate(input_ids=ids, **settings).tolist()
        )
        assert gpu.captures == 1 and gpu.replays


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"hidden_size": 32}, r"another base.*its model.layers.0.mlp.down_proj is \[32, 96\].* is \[48, 96\]"),
        ({"num_hidden_layers": 2}, "another base.*it adapts model.layers.1.mlp.down_proj"),
    ],
)
def test_an_adapter_for_another_base_is_refused(q, base, changes, message, tmp_path):
    with pytest.raises(QCompileError, match=message):
        q.load_adapter(saved(with_peft(language_model(**{"num_hidden_layers": 1} | changes)), tmp_path))
    assert error(q, base) < 1e-5


def test_a_base_with_more_layers_or_another_name(tuned, tmp_path):
    with pytest.raises(QCompileError, match=r"fewer layers.*model.layers.1"):
        qcompile.compile(language_model(), "float", **PLAIN).load_adapter(tuned[1][1])
    (named := language_model(num_hidden_layers=1)).name_or_path = str(tmp_path)
    with pytest.warns(QCompileWarning, match="trained on org/other"):
        q = qcompile.compile(named, "float", **PLAIN)
        q.load_adapter(edited(tuned[0][1], tmp_path / "a", base_model_name_or_path="org/other"))


def edited(folder, to, tensors=None, **settings):
    config = shutil.copytree(folder, to) / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    content = load_file(folder / "adapter_model.safetensors")
    save_file(
        content | {f"base_model.model.{key}": x for key, x in (tensors or {}).items()}, to / "adapter_model.safetensors"
    )
    return to


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "IA3"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"alora_invocation_tokens": [3]}, "alora"),
        ({"bias": "all"}, "bias='all'"),
        ({"r": 5}, "rank of 5"),
        ({"lora_alpha": "8"}, "not valid.*lora_alpha"),
        ({"rank_pattern": {"(": 2}}, "not valid"),
        ({"tensors": {"model.embed_tokens.lora_embedding_A": torch.ones(4, 101)}}, "lora_embedding_A"),
        ({"tensors": {"model.embed_tokens.weight": torch.ones(101, 48)}}, "replaces model.embed_tokens"),
        ({"tensors": {"model.norm.weight": torch.ones(48)}}, "model.norm, which is not a linear"),
        ({"tensors": {"lm_head.lora_A.weight": torch.full((4, 48), torch.nan)}}, "NaN"),
    ],
)
def test_what_would_not_run_as_in_peft_is_refused_by_name(q, tuned, changes, message, tmp_path):
    with pytest.raises(QCompileError, match=message):
        q.load_adapter(edited(tuned[0][1], tmp_path / "edited", **changes))


def test_bad_calls(q, tuned, tmp_path):
    with pytest.raises(QCompileError, match="No adapter is loaded"):
        q.disable_adapters()
    with pytest.raises(QCompileError, match=r"no adapter_config\.json"):
        q.load_adapter(tmp_path)
    q.load_adapter(tuned[0][1])
    with pytest.raises(QCompileError, match="loaded already"):
        q.load_adapter(tuned[1][1])
    with pytest.raises(QCompileError, match=r"No adapter named 'b'.*'default'"):
        q.set_adapter("b")


def test_a_change_that_was_not_recorded_is_refused(base, tuned, tmp_path, monkeypatch):
    def opaque(program, recipe):
        map_operand(layers_of(program)[1], 1, torch.clone)

    with pytest.raises(QCompileError, match=r"does not record.*q_proj"):
        qcompile.compile(base, "float", extra_passes=[opaque], **PLAIN).load_adapter(tuned[0][1])
    monkeypatch.setattr("qcompile.formats.artifact.bases.BasisWriter.record", lambda *_: None)  # as older ones saved
    with pytest.raises(QCompileError, match="compile the float model again"):
        reloaded(qcompile.compile(base, "float", rotate="R1", **PLAIN), tmp_path, **PLAIN).load_adapter(tuned[0][1])
