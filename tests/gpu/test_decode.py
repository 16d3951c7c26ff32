"""Whole models through `GraphSession`."""

import pytest
import torch
from gpu.cases import DEVICE
from models import language_model, relative_error, tokens

import qcompile
from qcompile.codegen.triton.attention import HeadTransform, PagedSpec
from qcompile.runtime.gpu import GraphSession
from qcompile.runtime.gpu_specs import gpu_specs

pytestmark = pytest.mark.filterwarnings("error::qcompile.errors.QCompileWarning")


@pytest.fixture(autouse=True)
def few_splits(monkeypatch):
    """The interpreter runs programs one by one, and a GPU's worth of idle ones would be most of the time."""
    monkeypatch.setattr(PagedSpec, "splits", lambda *_: 2)


@pytest.mark.parametrize(
    ("family", "rotate", "fused"),
    [
        ("qwen3", ("R3",), HeadTransform(1e-6, 16, torch.float32, 16)),
        ("gemma2", (), HeadTransform(None, 16, torch.float32)),
        ("gpt_neox", (), HeadTransform(None, 8, torch.float32)),
        ("gpt2", (), HeadTransform()),
    ],
)
def test_a_session_follows_the_original_model(family, rotate, fused):
    """Prefill, single tokens, prefill again. The families have full, partial and no rope, a window and a soft cap."""
    heads = {"n_head": 2} if family == "gpt2" else {"num_attention_heads": 2, "num_key_value_heads": 1}
    model = language_model(family, attention="eager", num_hidden_layers=2 if family == "gemma2" else 1, **heads)
    compiled = qcompile.compile(model, "float", rotate=rotate, kernels="triton", device=DEVICE)
    assert {x.transform for x in gpu_specs([compiled._stored])[1] if isinstance(x, PagedSpec)} == {fused}
    ids, mask = tokens(2, 10), torch.ones(2, 10, dtype=torch.bool)
    mask[0, :2] = mask[1, 6] = False
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        expected = model(ids, attention_mask=mask, position_ids=positions).logits

    session = compiled._engine.decoder.open(2, 10)
    assert isinstance(session.session, GraphSession) and {x.spec.transform for x in session.session._step.states} == {
        fused
    }
    for start, end in [(0, 6), (6, 7), (7, 9), (9, 10)]:
        logits = session.advance(ids[:, start:end].to(DEVICE), positions[:, start:end], mask[:, start:end]).cpu()
        real = mask[:, end - 1]
        assert relative_error(logits[real], expected[real, end - 1]) < 1e-4
    logits = compiled(ids.to(DEVICE), attention_mask=mask.to(DEVICE), position_ids=positions.to(DEVICE)).logits.cpu()
    assert relative_error(logits[mask], expected[mask]) < 1e-4


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_quantized_model_generates_as_on_the_reference_kernels(dtype):
    model = language_model("llama", dtype=dtype, num_hidden_layers=1)
    ours, theirs = (
        qcompile.compile(model, qcompile.Scheme(4, 32), rotate=(), kernels=kernels, device=device)
        for kernels, device in (("triton", DEVICE), ("reference", "cpu"))
    )
    options = {"max_new_tokens": 3, "eos_token_id": None, "return_dict_in_generate": True, "output_logits": True}
    generated = ours.generate(tokens(1, 5).to(DEVICE), **options)
    expected = theirs(generated.sequences.cpu()).logits
    room = 4 * torch.finfo(dtype).eps
    assert relative_error(torch.stack(generated.logits, 1).cpu(), expected[:, 4:-1]) < room
    assert relative_error(ours(generated.sequences).logits.cpu(), expected) < room
    assert {layer.kernel for layer in ours.report.layers} == {"triton"}
