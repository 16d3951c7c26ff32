"""One-token attention against float64, and whole models through `GraphSession`."""

import pytest
import torch
from gpu.cases import BFLOAT16, DEVICE
from models import language_model, relative_error, tokens

import qcompile
from qcompile.codegen.spec import AttentionSpec
from qcompile.codegen.triton.attention import DecodeSpec
from qcompile.runtime.cache import Slots
from qcompile.runtime.gpu import GraphSession, attention
from qcompile.runtime.gpu.launch import platform_of
from qcompile.runtime.target import KernelBuildError

pytestmark = pytest.mark.filterwarnings("error::qcompile.errors.QCompileWarning")


def attend(layer, q, keys, values, real):
    """One query for each head, at the last slot."""
    keys, values = (x.double().repeat_interleave(layer.heads // layer.kv_heads, 1) for x in (keys, values))
    scores = q.double() @ keys.mT * layer.scale
    scores = layer.softcap * (scores / layer.softcap).tanh() if layer.softcap else scores
    age = torch.arange(keys.shape[2]).flip(0)
    visible = (real != 0) & (age < (layer.window or len(age)))
    return scores.masked_fill(~visible[:, None, None], -torch.inf).softmax(-1).nan_to_num() @ values


@pytest.mark.parametrize("dtype", [torch.float16, BFLOAT16])
@pytest.mark.parametrize(
    ("layer", "rope", "slot", "splits"),
    [
        (AttentionSpec(2, 2, 16, 16, 0.25), True, 0, 2),
        (AttentionSpec(6, 2, 80, 24, 0.1), True, 300, 2),
        (AttentionSpec(17, 1, 12, 12, 0.3, window=70), False, 130, 3),
        (AttentionSpec(2, 1, 16, 16, 3.0, softcap=2.0), True, 64, 1),
        (AttentionSpec(1, 1, 16, 16, 0.25, window=1), False, 9, 1),
    ],
)
def test_attention(layer, rope, slot, splits, dtype, monkeypatch):
    monkeypatch.setattr(DecodeSpec, "splits", lambda *_: splits)
    batch, capacity, widths = 3, slot + 5, (layer.key_width, layer.value_width)
    keys, values = (torch.randn(batch, layer.kv_heads, capacity, width).to(dtype) for width in widths)
    keys[:, :, slot:] = values[:, :, slot:] = torch.nan  # as an unwritten cache may be
    real = torch.ones(batch, capacity, dtype=torch.int32)
    real[1, : slot * 2 // 3] = real[2] = 0
    merged = torch.randn(batch, layer.heads + layer.kv_heads, 1, layer.key_width).to(dtype)
    v = torch.randn(batch, layer.kv_heads, 1, 2 * layer.value_width).to(dtype)[..., ::2]
    turns = torch.randn(batch, 1, 1, layer.key_width)
    angles = [turns.cos().to(dtype), turns[:1].sin().to(dtype)] if rope else []

    slots = (Slots(x.to(DEVICE, copy=True), None, x.shape[-1], 0) for x in (keys, values))
    cache = attention.Cache(*slots, real.to(DEVICE), torch.tensor([slot]).int().to(DEVICE))
    inputs = [*merged.to(DEVICE).split([layer.heads, layer.kv_heads], 1), *(x.to(DEVICE) for x in (v, *angles))]
    spec = DecodeSpec(layer, dtype, dtype, dtype if rope else None)
    actual = attention.decode(spec, platform_of(DEVICE), cache, *inputs)

    if rope:
        low, high = merged.double().chunk(2, -1)
        merged = (merged.double() * angles[0] + torch.cat([-high, low], -1) * angles[1]).to(dtype)
    q, k = merged.split([layer.heads, layer.kv_heads], 1)
    keys[:, :, slot : slot + 1], values[:, :, slot : slot + 1] = k, v
    torch.testing.assert_close((cache.keys.data.cpu(), cache.values.data.cpu()), (keys, values), equal_nan=True)
    expected = attend(layer, q, keys[:, :, : slot + 1], values[:, :, : slot + 1], real[:, : slot + 1])
    eps = torch.finfo(dtype).eps
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=eps, atol=eps)
    assert not actual[2].any()


def test_the_first_use_check_of_attention(monkeypatch):
    monkeypatch.setattr(DecodeSpec, "splits", lambda *_: 2)
    spec = DecodeSpec(AttentionSpec(4, 2, 16, 16, 0.25, window=150), torch.float16, torch.float16, torch.float16)
    check, decode = attention.check_decode.__wrapped__, attention.decode
    check(spec, platform_of(DEVICE), DEVICE)
    monkeypatch.setattr(attention, "decode", lambda *args: decode(*args).flip(1))
    with pytest.raises(KernelBuildError, match="disagrees with the oracle"):
        check(spec, platform_of(DEVICE), DEVICE)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_neox", "gpt2"])
def test_a_session_follows_the_original_model(family):
    """Prefill, single tokens, prefill again. The families have full, partial and no rope, a window and a soft cap."""
    model = language_model(family, attention="eager", num_hidden_layers=2 if family == "gemma2" else 1)
    compiled = qcompile.compile(model, "float", kernels="triton", device=DEVICE)
    ids, mask = tokens(2, 10), torch.ones(2, 10, dtype=torch.bool)
    mask[0, :2] = mask[1, 6] = False
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        expected = model(ids, attention_mask=mask, position_ids=positions).logits

    session = compiled._engine.decoder.open(2, 10)
    assert isinstance(session, GraphSession)
    for start, end in [(0, 6), (6, 7), (7, 9), (9, 10)]:
        logits = session.advance(*(x[:, start:end].to(DEVICE) for x in (ids, positions, mask))).cpu()
        real = mask[:, end - 1]
        assert relative_error(logits[real], expected[real, end - 1]) < 1e-4
    with pytest.raises(ValueError, match="holds only 10"):
        session.advance(ids[:, :1], positions[:, :1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_quantized_model_generates_as_on_the_reference_kernels(dtype):
    model = language_model("llama", dtype=dtype, num_hidden_layers=1)
    ours, theirs = (
        qcompile.compile(model, qcompile.Scheme(4, 32), kernels=kernels, device=device)
        for kernels, device in (("triton", DEVICE), ("reference", "cpu"))
    )
    options = {"max_new_tokens": 3, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    generated = ours.generate(tokens(1, 5).to(DEVICE), **options)
    expected = theirs(generated.sequences.cpu()).logits
    room = 4 * torch.finfo(dtype).eps
    assert relative_error(torch.stack(generated.logits, 1).cpu(), expected[:, 4:-1]) < room
    assert relative_error(ours(generated.sequences).logits.cpu(), expected) < room
    assert {layer.kernel for layer in ours.report.layers} == {"triton"}
