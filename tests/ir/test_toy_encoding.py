"""An encoding that only this file defines is saved, loaded and run, with no edit to the source."""

import sys
from dataclasses import dataclass

import pytest
import torch
from artifacts import edit
from graphs import capture_language_model
from models import language_model, relative_error, tokens

import qcompile
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn
from qcompile.formats.artifact import save
from qcompile.formats.assets import Assets
from qcompile.ir.encodings import Encoding, PackedWeight
from qcompile.ir.layers import QuantizedLayer, install
from qcompile.ir.nodes import layer_name, layers_of, weight_of
from qcompile.ir.program import Constant, constant_of
from qcompile.passes.canonicalize import canonicalize
from qcompile.report import Layer

DOWN, UP = "model.layers.0.mlp.down_proj", "model.layers.0.mlp.up_proj"


@dataclass(frozen=True)
class Signs(Encoding):
    """`w[i, j] = ±(heights[i] @ widths[:, j])`: a sign for each weight, and sizes of a low rank."""

    name = "signs"
    setting_names = ("rank",)
    shared = ("widths",)

    rank: int

    def tensor_types(self):
        return {
            "is_positive": ((self.rows, self.columns), torch.bool),
            "heights": ((self.rows, self.rank), torch.bfloat16),
            "widths": ((self.rank, self.columns), torch.float32),
        }

    def dequantize(self, tensors):
        return torch.where(tensors["is_positive"], 1, -1) * (tensors["heights"].float() @ tensors["widths"])

    def describe(self):
        return f"W1 rank {self.rank}"


def in_signs(weight):
    """The packed weight, and its values in float64."""
    left, sizes, right = torch.linalg.svd(weight.abs(), full_matrices=False)
    heights, widths = (left * sizes)[:, :2].bfloat16(), right[:2].clone()
    packed = PackedWeight(Signs(*weight.shape, 2), {"is_positive": weight >= 0, "heights": heights, "widths": widths})
    return packed, torch.where(weight >= 0, 1, -1) * (heights.double() @ widths.double())


def saved(model, folder):
    """Save `model` in signs, but for one layer in integers, and give it the same values in float64."""
    canonicalize(program := capture_language_model(model).program)
    packed, layers, values = {}, {}, {}
    for node in layers_of(program):
        name, source = layer_name(node), constant_of(weight_of(node))
        if source not in packed:
            if name == DOWN:
                weight = rtn(source.float(), Grid(8, 16, symmetric=True))
                values[name] = weight.dequantize()
            else:
                weight, values[name] = in_signs(source.float())
            packed[source] = Constant.of(weight)
        layers[node], encoding = QuantizedLayer(packed[source]), packed[source].format
        program.report.layers.append(Layer(name, source.type.shape, encoding.describe(), "svd", None))
    install(program, layers)
    save(program, Assets.of(model), folder)
    for name, value in values.items():
        model.double().get_submodule(name).weight.data.copy_(value)
    return folder, model


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return saved(language_model(num_hidden_layers=1), tmp_path_factory.mktemp("signs") / "artifact")


def kernels_of(loaded):
    return {layer.name: layer.kernel for layer in loaded.report.layers}


def assert_same_logits(loaded, exact):
    with torch.no_grad():
        assert relative_error(loaded(tokens(2, 9)).logits.cpu(), exact(tokens(2, 9)).logits) < 1e-5


def test_it_runs_on_the_reference_kernels_and_saves_again(llama, tmp_path):
    folder, exact = llama
    assert_same_logits(loaded := qcompile.load(folder, kernels="reference"), exact)
    assert set(kernels_of(loaded).values()) == {"reference"}
    loaded.save(tmp_path / "again")
    (shard,) = folder.glob("weights*")
    assert (tmp_path / "again" / shard.name).read_bytes() == shard.read_bytes()


@pytest.mark.parametrize("generator", ["cpp", "triton"])
def test_a_generator_that_lacks_it_says_so_and_runs_the_other_layers(llama, generator, tmp_path):
    folder, exact = llama
    device = "cuda" if generator == "triton" and torch.cuda.is_available() else "cpu"
    with pytest.warns(qcompile.QCompileWarning, match=f"no {generator} kernel for the encoding 'signs'"):
        loaded = qcompile.load(folder, kernels=generator, device=device, exact_activations=True)
    assert_same_logits(loaded, exact)
    assert kernels_of(loaded)[UP] == f"reference (no {generator} kernel for signs)"
    assert kernels_of(loaded)[DOWN].startswith(generator)
    loaded.save(tmp_path / "again")
    assert_same_logits(qcompile.load(tmp_path / "again", kernels="reference"), exact)


def test_it_generates_without_the_native_step(llama):
    folder, exact = llama
    with pytest.warns(qcompile.QCompileWarning, match="encoding 'signs'"):
        loaded = qcompile.load(folder, kernels="cpp", exact_activations=True)
    with pytest.warns(qcompile.QCompileWarning, match="without the native decode step"):
        ids = loaded.generate(tokens(1, 5), max_new_tokens=4, do_sample=False)
    assert torch.equal(ids, exact.generate(tokens(1, 5), max_new_tokens=4, do_sample=False))


@pytest.mark.parametrize("format", ["gptq", "awq", "compressed-tensors", "gguf", "aoti"])
def test_a_format_that_cannot_hold_it_refuses_it_by_name(llama, format, tmp_path):
    loaded = qcompile.load(llama[0], kernels="reference")
    with pytest.raises(qcompile.QCompileError, match=r"has the encoding 'signs'|no cpp kernel for signs"):
        loaded.export(tmp_path / "out", format)


def test_it_is_exported_dense(llama, tmp_path):
    folder, exact = llama
    qcompile.load(folder, kernels="reference").export(tmp_path / "out", "dense")
    assert_same_logits(type(exact).from_pretrained(tmp_path / "out"), exact)


@pytest.mark.parametrize("name", ["unheard_of", "this"])
def test_an_unknown_encoding_is_refused_by_name_and_imports_nothing(llama, name, tmp_path):
    qcompile.load(llama[0], kernels="reference").save(folder := tmp_path / "artifact")
    edit(
        folder,
        "constants.json",
        lambda data: next(x["packed"] for x in data["constants"] if "packed" in x).update(encoding=name),
    )
    with pytest.raises(qcompile.QCompileError, match=f"encoding '{name}', and this qcompile knows only .*'int', "):
        qcompile.load(folder)
    assert name not in sys.modules
