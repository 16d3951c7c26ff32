"""Tiered tables: the encoding against float64, the solver against plain rounding, and models that have one."""

import copy
import functools
from dataclasses import replace

import pytest
import torch
from artifacts import contents, sign
from models import language_model, relative_error
from safetensors.torch import load_file, save_file

import qcompile
from qcompile import QCompileError
from qcompile.algorithms import tiers
from qcompile.algorithms.grid import Grid
from qcompile.algorithms.rtn import rtn
from qcompile.ir.encodings import TieredEncoding
from qcompile.ir.encodings.bits import unpack_bits
from qcompile.ir.interpreter import run
from qcompile.passes.layer_grids import TABLE_BITS, table_encoding
from qcompile.runtime.cpu.session import NativeSession

ROWS, WIDTH = 2050, 80
IDS = torch.randint(3, ROWS, (4, 24), generator=torch.Generator().manual_seed(0))
IDS[0, :8] = torch.arange(3, 11)  # likely rows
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
    encoding = replace(table_encoding(ROWS, WIDTH, bits), likely_rows=100)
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
    assert 8 * table_encoding(49152, 576, bits).nbytes / (49152 * 576) == pytest.approx(bits, abs=1e-4)


def test_likely_rows_cut_the_divergence_as_predicted(head):
    table, hessian, c, held = head
    encoding, measured = TieredEncoding(ROWS, WIDTH, 4, 64, 3, 160), tiers.priorities(table, c)

    def cost(packed):
        return divergence(held @ packed.dequantize().T, held @ table.weight.T)

    solved = cost(tiers.tiered(table, encoding, measured, hessian))
    assert 3 * solved < cost(tiers.tiered(table, encoding, tiers.priorities(table, None), hessian))
    assert 10 * solved < cost(rtn(table.weight, Grid(5, 64, symmetric=True)))
    (predicted,) = tiers.predicted_divergences(table, [encoding], hessian, c, measured)
    assert 0.5 < predicted / solved < 2


def test_the_first_tokens_of_other_scripts_are_likely(head):
    table, _, c, _ = head
    priority = tiers.priorities(table, c, foreign=[900, 1200, ROWS + 5])
    assert {0, 900, 1200, int(c.argmax())} <= set(priority.topk(100).indices.tolist())


@pytest.fixture(scope="module")
def original():
    return language_model("llama", vocab_size=ROWS, hidden_size=128, num_hidden_layers=1)


@pytest.fixture(scope="module")
def model(original):
    return qcompile.compile(original, **SETTINGS, exact_activations=True)


def interpreted(model, ids):
    return run(model._stored, [ids, torch.ones_like(ids), torch.arange(ids.shape[1]).expand_as(ids)])[0]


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
    model = qcompile.compile(original, qcompile.Scheme(5), **SETTINGS, kernels="reference")
    assert "tiered" in model.report.layers[0].scheme
    with torch.no_grad():
        expected = original(IDS, token_type_ids=IDS.flip(1)).logits
    assert relative_error(model(IDS, token_type_ids=IDS.flip(1)).logits, expected) < 0.15
