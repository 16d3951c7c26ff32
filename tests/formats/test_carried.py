"""Tensors that no graph reads, from the source to artifacts and exports."""

import json

import pytest
import torch
import transformers
from checkpoints import DOWN, SIZES, saved, small_model
from models import FAMILIES, VOCABULARY, randomize, tokens
from safetensors.torch import load_file, save_file

import qcompile
import qcompile.runtime.aoti
from qcompile import QCompileWarning
from qcompile.formats.pretrained.loading import assets_of

IDS, CT = tokens(), "compressed-tensors"
QUICK = {"method": "rtn", "rotate": (), "kernels": "reference"}
EXTRA = {
    "mtp.fc.weight": torch.arange(64 * 128.0).view(64, 128).bfloat16(),
    "mtp.norm.weight": torch.linspace(1, 2, 64),
    "model.layers.1.eh_proj.weight": torch.eye(64),
    "draft_to_target": torch.arange(7),
}
INV_FREQ = "model.layers.0.self_attn.rotary_emb.inv_freq"
pytestmark = pytest.mark.filterwarnings("ignore:The checkpoint .* does not use")


def with_tensors(model, folder, tensors):
    file = saved(model, folder) / "model.safetensors"
    save_file(load_file(file) | tensors, file)
    return folder


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return with_tensors(small_model(), tmp_path_factory.mktemp("source"), EXTRA | {INV_FREQ: torch.ones(8)})


def tensors_in(folder):
    return {name: x for file in folder.glob("*.safetensors") for name, x in load_file(file).items()}


def assert_holds(folder, expected):
    found = tensors_in(folder)
    torch.testing.assert_close({name: found.get(name) for name in expected}, expected, rtol=0, atol=0)


def why(model, name):
    return " ".join(skip.why for skip in model.report.skipped if name in skip.what)


@pytest.mark.parametrize("given", ["folder", "model"])
def test_what_the_class_does_not_load_is_carried_everywhere(given, source, tmp_path):
    model = source if given == "folder" else transformers.AutoModelForCausalLM.from_pretrained(source)
    qcompile.compile(model, target="gptq", **QUICK).save(tmp_path / "first")
    (loaded := qcompile.load(tmp_path / "first", kernels="reference")).save(tmp_path / "first")
    loaded.save_pretrained(tmp_path / "second")
    loaded.export(tmp_path / "gptq", "gptq")
    (foreign := qcompile.load(tmp_path / "gptq", kernels="reference")).export(tmp_path / "ct", CT)
    for place in ("first", "second", "gptq", "ct"):
        assert_holds(tmp_path / place, EXTRA)
        assert INV_FREQ not in tensors_in(tmp_path / place)
    assert all("carried over" in why(x, name) for name in EXTRA for x in (loaded, foreign))
    assert "computes" in why(loaded, INV_FREQ)
    gptq, ct = (json.loads((tmp_path / x / "config.json").read_text())["quantization_config"] for x in ("gptq", "ct"))
    assert "mtp.fc" in ct["ignore"] and r"-:mtp\.fc$" in gptq["dynamic"]


def test_auto_keeps_their_basis_and_an_export_never_holds_them_in_another(source, tmp_path):
    auto = qcompile.compile(source, calibration=tokens(4, 8), method="rtn", target="dense", kernels="reference")
    assert "R1" not in [choice.step for choice in auto.report.choices] and not auto.report.rotations["R1"]
    rotated = qcompile.compile(source, **QUICK | {"rotate": "R1"})
    assert "R1 has rotated" in why(rotated, "mtp.fc")
    rotated.save(tmp_path / "artifact")
    assert_holds(tmp_path / "artifact", EXTRA)
    with pytest.warns(QCompileWarning, match="leaves out the tensors .* R1 has rotated"):
        rotated.export(tmp_path / "dense", "dense")
    assert tensors_in(tmp_path / "dense").keys().isdisjoint(EXTRA)


def test_gguf_names_what_it_cannot_hold(source, tmp_path):
    (source / "LICENSE").write_text("terms")
    model = qcompile.compile(source, **QUICK)
    with pytest.warns(QCompileWarning) as caught:
        model.export(tmp_path / "one.gguf", "gguf", allow="no_vocabulary")
    assert all(name in " ".join(str(x.message) for x in caught) for name in ("draft_to_target", "LICENSE"))
    with pytest.warns(QCompileWarning, match="llama.cpp refuses tensors"):
        model.export(tmp_path / "folder", "gguf", allow="no_vocabulary")
    assert (tmp_path / "folder" / "LICENSE").read_text() == "terms"


def test_a_bias_that_the_class_ignores_is_not_handed_to_another_reader(tmp_path):
    model = qcompile.compile(
        with_tensors(small_model(), tmp_path / "source", {f"{DOWN}.bias": torch.ones(64)}), **QUICK
    )
    with pytest.warns(QCompileWarning, match=f"leaves out the tensor {DOWN}.bias"):
        model.export(tmp_path / "awq", "awq")
    assert f"{DOWN}.bias" not in tensors_in(tmp_path / "awq")


def test_renamed_stacked_and_removed_tensors_are_not_taken_for_unloaded(tmp_path):
    """Mixtral's experts are stacked as they load. GPT-2's class hides that its checkpoints hold masks."""
    extra = {"mtp.w": torch.ones(2), "transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    for family, carried in (("mixtral", set(extra)), ("gpt2", {"mtp.w"})):
        folder = with_tensors(small_model(family, num_hidden_layers=2), tmp_path / family, extra)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, num_hidden_layers=1)
        assert assets_of(model, None, is_given=False).tensors.keys() == carried


def test_a_source_that_has_gone_is_reported(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(saved(small_model(), tmp_path))
    (tmp_path / "model.safetensors").rename(tmp_path / "moved")
    assert "cannot be found" in why(qcompile.compile(model, **QUICK), "any tensors")


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.used, self.idle = torch.nn.Linear(16, 16), torch.nn.Linear(16, 4)
        self.tied = self.used
        self.register_buffer("steps", torch.tensor(5))
        self.register_buffer("scratch", torch.zeros(3), persistent=False)

    def forward(self, x):
        return self.tied(x)


def test_parameters_that_never_run_are_kept_as_they_were(tmp_path):
    model = TwoHeads()
    expected = {name: x.clone() for name, x in model.state_dict().items() if name.startswith(("idle", "steps"))}
    compiled = qcompile.compile(model, example_inputs=(torch.ones(2, 16),), **QUICK)
    model.idle.weight.data.zero_()
    compiled.save(tmp_path)
    assert_holds(tmp_path, expected)
    assert compiled._assets.tensors.keys() == expected.keys() and "carried over" in why(compiled, "idle.weight")


TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 8, "patch_size": 4}


def vision_language_model(kind, text, **settings):
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=TOWER, **settings)
    return randomize(transformers.AutoModelForImageTextToText.from_config(config))


def gemma3():
    text = FAMILIES["gemma3_text"] | SIZES | {"layer_types": ["full_attention"]}
    return vision_language_model("gemma3", text, mm_tokens_per_image=4, image_token_index=VOCABULARY - 1)


def test_a_package_names_the_tower_that_it_leaves_out(tmp_path, monkeypatch):
    compiled, programs = qcompile.compile(gemma3(), **QUICK), []
    monkeypatch.setattr(qcompile.runtime.aoti, "export", lambda bound, *_: programs.append(bound.program))
    with pytest.warns(QCompileWarning, match="leaves out the tensors model.(multi_modal|vision_tower)"):
        compiled.export(tmp_path, "aoti")
    (lost,) = [skip.what for skip in programs[0].report.skipped if skip.why.startswith("left out")]
    assert "language_model" not in lost and "lm_head" not in lost and "left out" not in why(compiled, "tower")
