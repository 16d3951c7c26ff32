"""Exports, loaded by transformers, and what `target=` and `export` refuse."""

import json
import warnings

import pytest
import torch
import transformers
from checkpoints import DOWN, QUERY, UP, in_transformers, small_model
from models import language_model, relative_error, tokens
from safetensors.torch import load_file
from tokenizer import tiny_tokenizer

import qcompile
from qcompile import QCompileError, QCompileWarning, Scheme
from qcompile.cli import main
from qcompile.cli.flags import RecipeFlags
from qcompile.formats.external import skeleton
from qcompile.formats.pretrained import tensors
from qcompile.pipeline import job

CT, IDS = "compressed-tensors", tokens()
CALIBRATION = tokens(8, 32, seed=1)
SCHEME = Scheme(4, 16)


def compiled(model, scheme=SCHEME, **settings):
    return qcompile.compile(model, scheme, kernels="reference", **settings)


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("family", "head_bits", "rotate"),
    [
        ("gemma3_text", 8, ("online", "R2", "R4")),  # 1 + w gains, a scaled and tied table
        ("gpt2", 16, ("R1", "R2", "R4")),  # transposed weights, and a shift that R1 makes the head's bias
        ("gpt_neox", 16, ("R1",)),  # a head that checkpoints and the class name differently
    ],
)
def test_dense_holds_any_recipe(family, head_bits, rotate, tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "SHARD_BYTES", 60_000)
    settings = {"calibration": CALIBRATION, "method": "gptq", "act_order": "group", "rotate": rotate}
    model = compiled(language_model(family), Scheme(3, 16, head_bits=head_bits), **settings)
    model.export(tmp_path, "dense")
    assert relative_error(in_transformers(tmp_path)(IDS).logits, model(IDS).logits) < 1e-4
    assert config_of(tmp_path)["tie_word_embeddings"] == (family == "gemma3_text")
    stored = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert ("embed_out.weight" in stored) == (family == "gpt_neox")


def test_trellis_codes_go_only_into_dense(tmp_path):
    model = compiled(small_model(), Scheme(3, encoding="trellis"), method="rtn", rotate=())
    model.export(tmp_path / "dense", "dense")
    assert relative_error(in_transformers(tmp_path / "dense")(IDS).logits, model(IDS).logits) < 1e-4
    for target, bits in ((CT, ""), ("gguf", ", bits=4")):
        with pytest.raises(QCompileError, match=f"encoding 'trellis'.*target='{target}'{bits} and encoding='auto'"):
            model.export(tmp_path / target, target)


@pytest.fixture(scope="module")
def targeted(tmp_path_factory):
    """A bfloat16 artifact with all that "auto" takes for compressed-tensors, two schemes, and a layer in float."""
    settings = {"ignore": "o_proj", "overrides": {DOWN: Scheme(3, None, symmetric=True)}, "calibration": CALIBRATION}
    model = compiled(small_model(dtype=torch.bfloat16), target=CT, tokenizer=tiny_tokenizer(), **settings)
    model.save(folder := tmp_path_factory.mktemp("targeted"))
    return model, folder


def test_a_target_keeps_auto_to_an_ordinary_checkpoint(targeted, tmp_path):
    pytest.importorskip("compressed_tensors")
    model, artifact = targeted
    assert {choice.step for choice in model.report.choices} == {"scaling", "R1", "R2", "gptq", "drift correction"}
    with pytest.raises(SystemExit, match="0"):
        main(["export", str(artifact), "-o", str(folder := tmp_path / "new" / "ct"), "--format", CT])
    assert load_file(folder / "model.safetensors")[f"{QUERY}.weight_scale"].dtype == torch.bfloat16
    assert relative_error(in_transformers(folder)(IDS).logits, model(IDS).logits) < 0.02
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template == tiny_tokenizer().chat_template
    with pytest.raises(QCompileError, match="replaces nothing"):
        model.export(folder, CT)
    with pytest.raises(QCompileError, match=r"has 3 bits\. Use bits=4"):
        model.export(tmp_path / "awq", "awq")
    assert not (tmp_path / "awq").exists()


def test_conversion_between_formats_changes_no_code(tmp_path):
    model = compiled(small_model(dtype=torch.float16), Scheme(4, 32, head_bits=16), method="rtn")
    model.export(tmp_path / "0", "awq")
    for number, format in enumerate(("gptq", CT, "awq")):
        with pytest.raises(SystemExit, match="0"):
            main(["export", str(tmp_path / str(number)), "-o", str(tmp_path / str(number + 1)), "--format", format])
    first, last = (load_file(tmp_path / name / "model.safetensors") for name in "03")
    torch.testing.assert_close(last, first, rtol=0, atol=0)


def test_r4_takes_an_explicit_choice_since_transformers_ignores_it(tmp_path):
    transform = pytest.importorskip("compressed_tensors.transform")
    model = compiled(small_model(), target=CT, rotate="R4", method="rtn")
    with pytest.raises(QCompileError, match=r"transformers ignores.*allow='hadamard'"):
        model.export(tmp_path, CT)
    with pytest.warns(QCompileWarning, match="wrong output"):
        model.export(tmp_path, CT, allow="hadamard")
    theirs, expected = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path).requires_grad_(False),
        model(IDS).logits,
    )
    assert relative_error(theirs(IDS).logits, expected) > 0.1

    # As a server does: the library's own transforms, at the locations that are not already in the weights.
    config = transform.TransformConfig.model_validate(config_of(tmp_path)["quantization_config"]["transform_config"])
    for scheme in config.config_groups.values():
        scheme.apply = [rule for rule in scheme.apply if rule.is_online()]
    transform.apply_transform_config(theirs, config)
    assert relative_error(theirs(IDS).logits, expected) < 1e-4
    key = f"{DOWN}.R4_64_input.weight"
    assert torch.equal(theirs.state_dict()[key], load_file(tmp_path / "model.safetensors")[key])


def test_g_idx_takes_an_explicit_choice(tmp_path):
    settings = {"calibration": CALIBRATION, "method": "gptq", "act_order": "group", "rotate": ()}
    model = compiled(small_model(), Scheme(4, 16, head_bits=16), **settings)
    with pytest.raises(QCompileError, match=r"vLLM has dropped.*allow='g_idx'"):
        model.export(tmp_path, "gptq")
    with pytest.raises(QCompileError, match="act_order='static'"):
        model.export(tmp_path, "awq", allow="g_idx")
    with pytest.warns(QCompileWarning, match="g_idx"):
        model.export(tmp_path, CT, allow=["g_idx"])
    assert relative_error(qcompile.load(tmp_path, kernels="reference")(IDS).logits, model(IDS).logits) < 1e-5


@pytest.mark.parametrize(
    ("target", "settings", "remedy"),
    [
        (CT, {"scheme": Scheme(4, 48)}, r"short last group\. Use group_size=64"),
        (CT, {"scheme": Scheme(4, 64), "tensor_parallel": 4}, r"on each of 4 GPUs.*group_size=16"),
        (CT, {"ignore": UP}, "do not share a scheme"),
        (CT, {"scheme": Scheme(4, 16, head_bits=4)}, "head_bits=16"),
        ("gptq", {"method": "hqq"}, r"fractional zero points.*method='gptq'"),
        ("awq", {"rotate": "R4"}, r"online Hadamard.*rotate=\('R2',\)"),
        (CT, {"scheme": Scheme(4, encoding="trellis")}, "cannot hold encoding='trellis'"),
        ("awq", {"act_order": "group"}, "act_order='static'"),
        ("gguf", {}, "blocks of 32. Use group_size=64"),
        ("gptq", {"tensor_parallel": 3}, "cannot share 4 heads"),
        ("gtpq", {}, "nearest names are 'gptq'"),
        (None, {"tensor_parallel": 2}, "Pass target="),
    ],
)
def test_what_a_target_cannot_hold_is_refused_before_calibration(target, settings, remedy, monkeypatch):
    monkeypatch.delattr(job, "make_batches")
    with pytest.raises(QCompileError, match=remedy):
        compiled(small_model(), target=target, calibration=CALIBRATION, **settings)


def test_a_deep_model_is_judged_by_one_block_of_each_kind(tmp_path, monkeypatch):
    source, captured, capture = small_model(num_hidden_layers=5), [], skeleton.capture_empty_language_model

    def counting(model):
        captured.append([index for index, block in enumerate(model.model.layers) if list(block.parameters())])
        return capture(model)

    monkeypatch.setattr(skeleton, "capture_empty_language_model", counting)
    with pytest.raises(QCompileError, match=r"layers\.3\.self_attn\.q_proj and .*do not share a scheme"):
        compiled(source, target=CT, ignore="layers.3.self_attn.v_proj")
    model = compiled(source, Scheme(8, 32), target=CT, method="rtn", rotate="R1")
    with pytest.raises(QCompileError, match="has 8 bits"):
        model.export(tmp_path, "awq")
    assert captured == [[0, 3], [0], [0]]
    model.export(tmp_path, "dense")
    assert relative_error(in_transformers(tmp_path)(IDS).logits, model(IDS).logits) < 1e-4


def test_a_refusal_names_no_target_that_would_be_refused(tmp_path):
    model = compiled(language_model("gpt2", n_layer=1), Scheme(3, encoding="trellis"), method="rtn", rotate=())
    with pytest.raises(QCompileError, match=r"stored transposed.*Use target='gptq'"):
        model.export(tmp_path, CT)


def test_auto_gives_no_gain_to_a_norm_that_has_no_parameter(tmp_path):
    source = small_model("olmo")
    with pytest.raises(QCompileError, match=r"a gain at .* no parameter for"):
        compiled(source).export(tmp_path, "dense")
    model = compiled(source, target="dense")
    assert model.report.scaled_spaces and any("its norm's gain" in skip.why for skip in model.report.skipped)
    model.export(tmp_path, "dense")
    assert relative_error(in_transformers(tmp_path)(IDS).logits, model(IDS).logits) < 1e-4


def test_a_model_that_is_more_than_its_class_is_not_exported(tmp_path):
    source = small_model()
    source.get_submodule(UP).register_forward_hook(lambda module, args, y: 2 * y)
    with pytest.raises(QCompileError, match="more than its class"):
        compiled(source).export(tmp_path, "dense")
    with pytest.raises(QCompileError, match="more than its class"):
        compiled(source, target="dense")
    assert not list(tmp_path.iterdir())
    with pytest.raises(QCompileError, match="causal language models"):
        compiled(torch.nn.Linear(16, 16), example_inputs=(torch.ones(2, 16),)).export(tmp_path, "dense")


@pytest.mark.parametrize("target", [CT, "gptq", "awq"])
def test_a_targets_default_scheme_is_one_that_vllm_takes(target, tmp_path):
    with warnings.catch_warnings(action="error", category=QCompileWarning):
        qcompile.compile(small_model(), target=target, method="rtn", kernels="reference").export(tmp_path, target)
    settings = config_of(tmp_path)["quantization_config"]
    assert target != "gptq" or (settings["sym"], settings["checkpoint_format"], settings["bits"]) == (True, "gptq", 4)


@pytest.mark.parametrize(
    ("flags", "symmetric"),
    [
        ({"target": "gptq", "group_size": 128}, True),
        ({"target": "gptq", "symmetric": False}, False),
        ({"target": CT, "bits": 3}, True),
        ({"target": "gguf", "bits": 8}, True),
        ({"target": CT}, False),
    ],
)
def test_flags_that_are_not_given_follow_the_target(flags, symmetric):
    assert RecipeFlags(**flags).arguments("none")["scheme"].symmetric == symmetric


@pytest.mark.parametrize(
    ("target", "scheme", "message"),
    [
        ("gptq", Scheme(), "for GPTQModel.*no zero points at 4 bits.*symmetric=True"),
        ("gptq", Scheme(3, symmetric=True), "for GPTQModel.*does not run 3 bits"),
        ("awq", Scheme(4, 16), "for transformers and AutoAWQ.*no groups of 16"),
        (CT, "W4A8", "for transformers.*int8 inputs only with its Humming kernels"),
    ],
)
def test_a_choice_that_vllm_does_not_take_is_written_with_a_warning(target, scheme, message, tmp_path):
    with pytest.warns(QCompileWarning, match=message):
        model = compiled(small_model(), scheme, target=target, method="rtn", rotate=())
    with pytest.warns(QCompileWarning, match=message):
        model.export(tmp_path, target)
    assert (tmp_path / "model.safetensors").exists()
