"""What is saved comes back, and what could not come back is not saved."""

import dataclasses
import gc
import json
import math
import os
import shutil
import weakref
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
import transformers
from artifacts import Function, contents, packed_llama
from graphs import capture_language_model
from models import Nameless, language_model, randomize, tokens
from safetensors.torch import load_file
from tokenizer import ids_of, tiny_tokenizer
from torch import nn

import qcompile
from qcompile.errors import QCompileError
from qcompile.formats.artifact import constants, is_artifact, load, save
from qcompile.formats.assets import Assets
from qcompile.frontend.capture import capture_module
from qcompile.ir.interpreter import run
from qcompile.ir.nodes import insert, map_operand
from qcompile.ir.ops import aten, qc
from qcompile.ir.program import constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.passes.canonicalize import canonicalize
from qcompile.report import Layer


@pytest.fixture(scope="module")
def llama():
    return packed_llama()


def reloaded(program, folder):
    save(program, Assets(), folder / "artifact")
    return load(folder / "artifact")[0]


def assert_same_outputs(program, loaded, inputs):
    for actual, expected in zip(run(loaded, inputs), run(program, inputs), strict=True):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_every_kind_of_packed_weight_gives_the_same_bits(llama, tmp_path):
    loaded = reloaded(llama.program, tmp_path)
    ids = tokens(3, 7)
    assert_same_outputs(llama.program, loaded, [ids, torch.ones_like(ids), torch.arange(7).repeat(3, 1)])
    formats = [constant.format for constant in loaded.constants()]
    assert formats == [constant.format for constant in llama.program.constants()]
    assert len({(format.zero, format.name) for format in formats if format}) == 4
    assert loaded.report == llama.program.report
    assert loaded.signature.language_model == llama.program.signature.language_model


def test_a_tied_weight_is_stored_once_and_keeps_both_names(llama, tmp_path):
    nodes = {node.meta["name"]: node for node in reloaded(llama.program, tmp_path).graph.nodes if is_constant(node)}
    assert constant_of(nodes["lm_head.weight"]) is constant_of(nodes["model.embed_tokens.weight"])
    (shard,) = (tmp_path / "artifact").glob("*.safetensors")
    stored = sum(tensor.nbytes for tensor in load_file(shard).values())
    assert stored == sum(constant.nbytes for constant in llama.program.constants())


def test_sizes_are_equal_exactly_where_they_were(tmp_path):
    program = capture_module(Function(lambda _, x: torch.cat([x, x], 1).flatten() + 1), (torch.ones(2, 3),), {}).program
    loaded = reloaded(program, tmp_path)
    before, after = ([size for n in p.graph.nodes if is_tensor(n) for size in shape_of(n)] for p in (program, loaded))
    assert len(set(before)) == len(set(after)) == len(set(zip(before, after, strict=True))) == 4
    assert [axis.name for axis in loaded.signature.inputs[0].shape] == list(map(str, shape_of(loaded.inputs[0])))


def test_saving_what_was_loaded_writes_the_same_bytes_even_over_itself(llama, tmp_path):
    save(llama.program, Assets({"config.json": b"{}"}, "org/model"), tmp_path)
    first = contents(tmp_path)
    program, assets = load(tmp_path)
    save(program, assets, tmp_path)
    assert contents(tmp_path) == first
    shutil.rmtree(tmp_path)
    assert_same_outputs(llama.program, program, llama.inputs)


def test_weights_are_sharded(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "SHARD_BYTES", 6000)
    loaded = reloaded(llama.program, tmp_path)
    shards = [load_file(path) for path in (tmp_path / "artifact").glob("*.safetensors")]
    assert len(shards) >= 4
    assert all(sum(tensor.nbytes for tensor in shard.values()) <= 6000 for shard in shards)
    assert_same_outputs(llama.program, loaded, llama.inputs)


def test_a_loaded_program_holds_no_value_and_maps_no_file(llama, tmp_path):
    loaded = reloaded(llama.program, tmp_path)
    codes = [weakref.ref(constant.load().tensors["codes"]) for constant in loaded.constants() if constant.format]
    kept = [constant.load() for constant in loaded.constants() if not constant.format]
    gc.collect()
    assert kept and codes and not any(reference() is not None for reference in codes)
    if os.path.exists("/proc/self/maps"):
        with open("/proc/self/maps") as maps:
            assert str(tmp_path) not in maps.read()


def test_a_derived_constant_is_stored_in_its_types_dtype(tmp_path):
    model = Function(lambda self, x: x @ self.w, w=torch.randn(8, 4, dtype=torch.float16).T)
    program = capture_module(model, (torch.ones(2, 4, dtype=torch.float16),), {}).program
    (product,) = program.find(aten.matmul.default)
    map_operand(product, 1, lambda w: w / 3)
    (constant,) = reloaded(program, tmp_path).constants()
    assert torch.equal(constant.load(), (model.w.float() / 3).half())

    map_operand(product, 1, lambda w: w * 1e6)
    with pytest.raises(QCompileError, match="the constant w: it has a value too large for float16"):
        reloaded(program, tmp_path)


def _literals(self, x):
    masked = x.masked_fill(x > 1, -math.inf).softmax(-1).nan_to_num(nan=0.0)
    halves = torch.div(x, 2, rounding_mode="floor") + F.gelu(x, approximate="tanh") + F.pad(x, (1, 1), "reflect")[:, 2:]
    counted = torch.arange(x.shape[1] // 2 + 1, dtype=torch.float64, device=x.device).sum() * x.shape[0] ** -0.5
    spectrum = (torch.fft.rfft(x, norm="ortho") * (1 + 2j)).abs()
    return (
        masked,
        halves,
        counted,
        spectrum,
        x.max(1).values,
        x[:, self.index],
        x.clone(memory_format=torch.preserve_format),
    )


MODELS = {
    "literals": lambda: (Function(_literals, index=torch.tensor([2, 0])), torch.randn(3, 6)),
    "nameless": lambda: (randomize(Nameless(layers=1)), tokens()),
    "convolutions": lambda: (
        nn.Sequential(
            nn.Conv2d(3, 4, 3, padding="same"), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Upsample(scale_factor=2.0)
        ),
        torch.randn(2, 3, 8, 8),
    ),
    "encoder": lambda: (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(2, 5, 16)),
}


@pytest.mark.parametrize("name", MODELS)
def test_other_modules_come_back(name, tmp_path):
    model, x = MODELS[name]()
    program = capture_module(model, (x,), {}, None if name != "encoder" else ({0: torch.export.Dim.AUTO},)).program
    assert_same_outputs(program, reloaded(program, tmp_path), [torch.cat([x, x])])


def test_a_bf16_language_model_comes_back(tmp_path):
    captured = capture_language_model(language_model("gpt2", n_layer=1, dtype=torch.bfloat16))
    loaded = reloaded(captured.program, tmp_path)
    assert loaded.dtype == torch.bfloat16
    assert_same_outputs(captured.program, loaded, captured.inputs)


def test_a_mixture_of_experts_comes_back_with_no_op_of_transformers(tmp_path):
    captured = capture_language_model(language_model("mixtral", num_hidden_layers=1))
    canonicalize(captured.program)
    loaded = reloaded(captured.program, tmp_path)
    torch.testing.assert_close(run(loaded, captured.inputs), captured.outputs, rtol=1e-4, atol=1e-4)
    assert len(loaded.find(qc.float_experts.default)) == 2


@dataclasses.dataclass
class Result:
    pair: tuple
    extra: dict


def test_a_nested_call_and_result_come_back_without_their_classes(tmp_path):
    class Model(nn.Module):
        def forward(self, xs, limit, mode="a"):
            pair = namedtuple("Pair", "low high")(xs[0].clamp(max=limit), [xs[1] + 1, None])
            return Result(pair, {"mode": mode, 7: xs[0] * 2})

    x = torch.randn(2, 3)
    loaded = reloaded(capture_module(Model(), ([x, x + 1], math.inf), {"mode": "'); é"}).program, tmp_path)
    result = loaded.signature.result.fill(iter(run(loaded, loaded.signature.bind(([x, x], math.inf, "'); é"), {}))))
    assert not isinstance(result, Result)
    assert torch.equal(result.pair.low, x) and torch.equal(result.pair.high[0], x + 1) and result.pair.high[1] is None
    assert result.extra["mode"] == "'); é" and torch.equal(result.extra[7], x * 2)
    with pytest.raises(QCompileError, match="'limit' differs"):
        loaded.signature.bind(([x, x], 1.0, "'); é"), {})


def test_an_error_that_is_not_a_number_is_saved_as_unknown(llama, tmp_path):
    program = llama.program.copy()
    program.report.layers = [Layer("dead", (1, 1), "W4", "rtn", math.nan)]
    assert reloaded(program, tmp_path).report.layers[0].error is None
    assert "NaN" not in (tmp_path / "artifact" / "report.json").read_text()


@pytest.mark.parametrize(
    ("target", "args", "message"),
    [
        (aten.from_file.default, ("/etc/passwd",), "aten.from_file.default"),
        (aten.empty_strided.default, ([2], [1]), "aten.empty_strided.default"),
        (print, ("hello",), "'print' is not one"),
        (aten.einsum.default, ("a'b", []), "cannot take"),
        (aten.ones.default, (slice(1),), "slice has no form"),
    ],
)
def test_what_cannot_be_loaded_is_refused_at_save(llama, tmp_path, target, args, message):
    save(llama.program, Assets(), tmp_path / "old")
    before = contents(tmp_path)
    program = llama.program.copy()
    insert(program.outputs[0], target, *args, type=type_of(program.outputs[0]))
    for name in ("old", "new"):
        with pytest.raises(QCompileError, match=f"cannot be saved.*{message}"):
            save(program, Assets(), tmp_path / name)
    assert contents(tmp_path) == before and os.listdir(tmp_path) == ["old"]


def test_transformers_reads_the_tokenizer_and_never_makes_random_weights(llama, tmp_path):
    model, tokenizer = language_model(), tiny_tokenizer()
    model.name_or_path = "org/model"
    model.generation_config.repetition_penalty = 1.25
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "tools"}
    save(llama.program, Assets.of(model, tokenizer), tmp_path)
    assets = load(tmp_path)[1]
    assert is_artifact(tmp_path) and assets.source == "org/model"
    assert assets.json("generation_config.json")["repetition_penalty"] == 1.25
    assert assets.config().hidden_size == 48
    for loaded in (assets.tokenizer(), transformers.AutoTokenizer.from_pretrained(tmp_path)):
        assert loaded("a b")["input_ids"] == [1, *ids_of("a b")]
        assert loaded.chat_template == tokenizer.chat_template
    assert isinstance(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), qcompile.CompiledModel)
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path, config=model.config)


def test_a_tokenizer_runs_no_code_and_opens_no_path_that_its_files_name(tmp_path):
    files = dict(Assets.of(None, tiny_tokenizer()).files)
    settings = json.loads(files["tokenizer_config.json"])
    (tmp_path / "outside.json").write_bytes(files.pop("tokenizer.json"))
    files["custom.py"] = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    outside = {"tokenizer_file": str(tmp_path / "outside.json")}
    custom = {"tokenizer_class": "Custom", "auto_map": {"AutoTokenizer": [None, "custom.Custom"]}}
    for change in (outside, custom):
        with pytest.raises(QCompileError, match="tokenizer cannot be read"):
            Assets(files | {"tokenizer_config.json": json.dumps(settings | change).encode()}).tokenizer()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"{", b"[1]", b"\xff"])
def test_a_companion_that_is_not_a_json_object_is_named(content):
    with pytest.raises(QCompileError, match=r"generation_config\.json cannot be read"):
        Assets({"generation_config.json": content}).json("generation_config.json")
