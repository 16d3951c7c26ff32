"""Tiered tables: the encoding against float64, the solver against plain rounding, and models that have one."""

import copy
import functools
from dataclasses import replace

import gguf
import pytest
import torch
from artifacts import contents, sign
from gpu.devices import real_or_simulated
from graphs import family, inputs_for
from models import language_model, relative_error
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import qcompile
from qcompile import QCompileError, Scheme
from qcompile.algorithms import tiers
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn
from qcompile.formats.assets import Assets, saved_files
from qcompile.ir.encodings import TieredEncoding
from qcompile.ir.encodings.bits import unpack_bits
from qcompile.ir.interpreter import run
from qcompile.model import CompiledModel
from qcompile.passes.layer_grids import TABLE_BITS
from qcompile.passes.recipe import Method, Recipe, Rotation
from qcompile.pipeline.quantize import planned
from qcompile.runtime.bind import Machine
from qcompile.runtime.cpu.session import NativeSession

ROWS, WIDTH = 2050, 80
IDS = torch.randint(3, ROWS, (4, 24), generator=torch.Generator().manual_seed(0))
IDS[0, :8] = torch.arange(3, 11)  # likely rows
SIZES = {"vocab_size": ROWS, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
SETTINGS = {"method": "gptq", "rotate": (), "calibration": IDS}


def divergence(actual, expected):
    p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return float((p.exp() * (p - q)).sum(-1).mean())


@pytest.fixture(scope="module")
def head():
    """A table with a large mean and uneven columns, whose likely tokens come last, and inputs for it."""
    generator = torch.Generator().manual_seed(0)
    spread = torch.randn(WIDTH, generator=generator).exp()
    weight = (torch.randn(ROWS, WIDTH, generator=generator) + 3) * spread
    inputs = (0.25 * torch.randn(600, WIDTH, generator=generator) + torch.eye(WIDTH)[0]) / spread
    weight[-60:, 0] += 7 * spread[0]
    table, fitted = tiers.Table.of(weight), inputs[:300]
    c = table.sensitivities(fitted, lambda products: products) / len(fitted)
    return table, fitted.T @ fitted / len(fitted), c, inputs[300:]


@pytest.mark.parametrize("bits", TABLE_BITS[:-1])
def test_the_stored_tensors_mean_what_the_format_says(head, bits):
    table, hessian, c, _ = head
    encoding = replace(tiers.encoding_for(ROWS, WIDTH, bits), likely_rows=100)
    packed = tiers.tiered(table, encoding, tiers.priorities(table, c), hessian)
    stored, likely = packed.tensors, packed.tensors["likely"].bool()
    assert sum(x.nbytes for x in stored.values()) == encoding.nbytes
    levels = unpack_bits(stored["codes"], encoding.bits, WIDTH).double() - 2 ** (encoding.bits - 1)
    levels[likely] += unpack_bits(stored["low_codes"], encoding.low_bits, WIDTH) / 2**encoding.low_bits
    pair = torch.tensor([[1, 1], [1, -1]], dtype=torch.float64) / 2**0.5
    blocks = torch.block_diag(*(functools.reduce(torch.kron, [pair] * n) for n in (6, 4)))
    rotated = levels * stored["scales"].double().repeat_interleave(64, 1)[:, :WIDTH]
    expected = rotated @ blocks * stored["column_scales"] + stored["mean"]
    assert relative_error(packed.dequantize(), expected) < 1e-6
    for rows in (IDS.flatten(), slice(5, 2040, 7), (~likely).nonzero()[:3, 0]):
        assert relative_error(packed[rows].dequantize(), expected[rows]) < 1e-6
    assert 8 * tiers.encoding_for(49152, 576, bits).nbytes / (49152 * 576) == pytest.approx(bits, abs=1e-4)


def test_likely_rows_cut_the_divergence(head):
    table, hessian, c, held = head
    encoding, measured = TieredEncoding(ROWS, WIDTH, 4, 64, 3, 160), tiers.priorities(table, c)

    def cost(packed):
        return divergence(held @ packed.dequantize().T, held @ table.weight.T)

    solved = cost(tiers.tiered(table, encoding, measured, hessian))
    assert 3 * solved < cost(tiers.tiered(table, encoding, tiers.priorities(table, None), hessian))
    assert 10 * solved < cost(rtn(table.weight, Grid(5, 64, symmetric=True)))


def test_added_tokens_and_those_of_other_scripts_are_likely(head):
    table, _, c, _ = head
    words = {{900: "я", 1200: "中"}.get(index, f"w{index}"): index for index in range(1500)}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(WordLevel(words, "w0")), eos_token="<end>")
    foreign = Assets(saved_files(tokenizer)).foreign_tokens()
    likely = tiers.priorities(table, c, [*foreign, [ROWS + 5]]).topk(100).indices
    assert {0, 900, 1200, 1500, int(c.argmax())} <= set(likely.tolist())


@pytest.fixture(scope="module")
def original():
    return family("llama", **SIZES)[0]


@pytest.fixture(scope="module")
def model(original):
    return qcompile.compile(original, **SETTINGS, exact_activations=True)


def interpreted(model, ids):
    return run(model._stored, inputs_for(model._stored, ids))[0]


def test_the_kernels_compute_the_stored_table(model, steps):
    rows = {layer.name: layer for layer in model.report.layers}
    for layer in (rows["lm_head"], rows["model.embed_tokens"]):
        assert (layer.scheme, layer.method, layer.kernel[:3]) == ("W5 g64 tiered, 8% at 7", "gptq", "cpp")
    expected, logits = interpreted(model, IDS), model(IDS).logits
    assert relative_error(logits, expected) < 1e-5
    assert torch.equal(model(IDS[:1]).logits, logits[:1])
    assert relative_error(model(IDS, logits_to_keep=2).logits, expected[:, -2:]) < 1e-5
    out = model.generate(IDS, max_new_tokens=3, do_sample=False, return_dict_in_generate=True, output_logits=True)
    assert {kind for kind, _ in steps} == {NativeSession}
    assert relative_error(torch.stack(out.logits, 1), interpreted(model, out.sequences)[:, -4:-1]) < 1e-4
    with pytest.raises(QCompileError, match="outside"):
        model(IDS + ROWS)


def test_a_table_is_held_once_and_saved_again_unchanged(model, tmp_path):
    weights = [call.operands().weight[0] for call in (model._bound.calls[x] for x in ("lm_head", "model.embed_tokens"))]
    assert weights[0].data_ptr() == weights[1].data_ptr()
    model.save(tmp_path / "first")
    (loaded := qcompile.load(tmp_path / "first", exact_activations=True)).save(tmp_path / "second")
    assert torch.equal(loaded(IDS).logits, model(IDS).logits)
    (shard,) = (tmp_path / "first").glob("weights-*")
    good = shard.read_bytes()
    assert contents(tmp_path / "second")[shard.name] == good
    damages = {"likely": lambda x: 1 - x, "column_scales": torch.zeros_like, "mean": lambda x: x[1:].clone()}
    for part, damage in damages.items():
        shard.write_bytes(good)
        save_file(
            {key: damage(x) if key.endswith(f":{part}") else x.clone() for key, x in load_file(shard).items()}, shard
        )
        sign(tmp_path / "first")
        with pytest.raises(QCompileError, match="constant"):
            qcompile.load(tmp_path / "first")


def test_an_adapter_on_the_head_runs_in_its_basis(original, model, tmp_path):
    lora = pytest.importorskip("adapters.lora")
    (untied := copy.deepcopy(original)).config.tie_word_embeddings = False
    peft_model = lora.with_peft(untied, target_modules=["lm_head"])
    peft_model.save_pretrained(tmp_path, save_embedding_layers=False)
    (adapted := copy.deepcopy(model)).load_adapter(tmp_path)
    with torch.no_grad():
        wanted = peft_model(IDS).logits - original(IDS).logits
    assert relative_error(adapted(IDS).logits - model(IDS).logits, wanted) < 0.3


def test_token_types_are_looked_up_in_a_tiered_table():
    original = language_model("gpt2", vocab_size=ROWS, n_embd=128, n_layer=1)
    model = qcompile.compile(original, Scheme(5), **SETTINGS, kernels="reference")
    assert "tiered" in model.report.layers[0].scheme
    with torch.no_grad():
        expected = original(IDS, token_type_ids=IDS.flip(1)).logits
    assert relative_error(model(IDS, token_type_ids=IDS.flip(1)).logits, expected) < 0.15


def test_a_gpu_runs_it_under_a_graph():
    pytest.importorskip("triton")
    recipe = Recipe(table_bits={"lm_head": 4.5})
    program = planned(family("llama", num_hidden_layers=0, vocab_size=400, hidden_size=128)[1], recipe)
    ids, options = torch.tensor([[3, 399]]), {"return_dict_in_generate": True, "output_logits": True}
    with real_or_simulated() as gpu:
        model = CompiledModel(program, Assets(), Machine(torch.device("cuda", 0)))
        out = model.generate(ids.cuda(), max_new_tokens=3, do_sample=False, **options)
        logits, sequences = torch.stack(out.logits, 1).cpu(), out.sequences.cpu()
        assert gpu.captures == 1 and gpu.replays
    assert relative_error(logits, run(program, inputs_for(program, sequences))[0][:, -4:-1]) < 2e-3


def test_other_formats_get_it_in_float(model, tmp_path):
    model.export(tmp_path / "dense", "dense")
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "dense").requires_grad_(False)
    assert relative_error(theirs(IDS).logits, model(IDS).logits) < 1e-5
    with pytest.warns(qcompile.QCompileWarning, match="written in float. target='gguf'"):
        model.export(tmp_path / "tiny.gguf", "gguf", allow="no_vocabulary")
    tensors = {x.name: x.data for x in gguf.GGUFReader(tmp_path / "tiny.gguf").tensors}
    assert torch.equal(torch.tensor(tensors["token_embd.weight"]), theirs.lm_head.weight)
    assert "output.weight" not in tensors
    model.export(tmp_path / "packed", "compressed-tensors")
    assert (
        relative_error(qcompile.load(tmp_path / "packed", kernels="reference")(IDS).logits, theirs(IDS).logits) < 1e-5
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "W5 g64 tiered"),
        ({"scheme": Scheme(3)}, "W4 g64 tiered"),
        ({"rotations": frozenset({Rotation.R1})}, "W5 g64 tiered"),  # which unties the table
        ({"table_bits": {"lm_head": 2.5}, "method": Method.RTN}, "W2 g64 tiered"),
        ({"table_bits": {"lm_head": 8}}, "W8 g64 sym"),
        ({"scheme": Scheme(6)}, "W8 g64 sym"),
        ({"scheme": Scheme(head_bits=4)}, "W4 g64 asym"),
        ({"method": Method.RTN}, "W8 g64 sym"),  # no data
    ],
)
def test_the_level_that_a_table_gets(model, changes, expected):
    report = planned(family("llama", **SIZES)[1], replace(Recipe(method=Method.GPTQ), **changes)).report
    assert report.layers[0].scheme.startswith(expected) and report.layers[-1].scheme.startswith(expected)
    assert changes or report.bytes == model.report.bytes
