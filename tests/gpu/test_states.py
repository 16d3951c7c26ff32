"""Every kind of state under the CUDA graph, on a real or a simulated GPU."""

import functools

import pytest
import torch
from gpu.devices import real_or_simulated
from models import language_model, relative_error, tokens
from sessions import batch_on

import qcompile
from qcompile import QCompileError
from qcompile.codegen.triton.platform import PLATFORMS
from qcompile.errors import KernelBuildError, QCompileWarning
from qcompile.runtime.gpu import attention, graph_session, recurrence, resources, rowwise, target
from qcompile.runtime.gpu_specs import gpu_specs
from qcompile.runtime.slowdowns import Slowdowns
from qcompile.runtime.step import derive_step
from qcompile.runtime.torch_session import TorchSession

pytestmark = pytest.mark.filterwarnings("error::qcompile.errors.QCompileWarning")

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
MODELS = {  # each one's settings, and the most launches that a token may take
    "gpt_oss": (
        SMALL
        | {"num_hidden_layers": 1, "layer_types": ["sliding_attention"], "sliding_window": 3}
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "max_position_embeddings": 256},
        23,
    ),
    "gemma4_text": (
        SMALL
        | {"num_kv_shared_layers": 1, "layer_types": ["full_attention"] * 2, "global_head_dim": 16}
        | {"hidden_size_per_layer_input": 0},
        38,
    ),
    "mamba2": ({"num_hidden_layers": 1, "hidden_size": 16, "num_heads": 2}, 16),
    "qwen3_5_text": (SMALL | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}, 40),
}
GREEDY = {"max_new_tokens": 3, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def gpu():
    """The checks on first use have tests of their own, and would be most of the time here."""
    with real_or_simulated() as device, pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention.PagedSpec, "splits", lambda *_: 1)
        patch.setattr(target.TritonKernel, "_check", lambda *_: None)
        for module in (attention, recurrence, rowwise):
            patch.setattr(module, "check", lambda *_: None)
        yield device
        pair.cache_clear()


@functools.cache
def pair(family):
    model = language_model(family, **MODELS[family][0])
    return model, qcompile.compile(model, "float", rotate=(), device="cuda")


def padded(length):
    mask = torch.arange(length) >= torch.tensor([[2], [0]])
    return tokens(2, length), (mask.cumsum(1) - 1) * mask, mask


def advance(session, inputs, start, end):
    return session.advance(inputs[0][:, start:end].cuda(), *(x[:, start:end] for x in inputs[1:])).cpu()


@pytest.mark.parametrize("family", MODELS)
def test_one_graph_gives_the_originals_tokens_with_no_wait(gpu, family):
    (model, compiled), (ids, _, mask), captures = pair(family), padded(4), gpu.captures
    expected = model.generate(ids, attention_mask=mask.long(), **GREEDY)
    actual = compiled.generate(ids.cuda(), attention_mask=mask.long().cuda(), **GREEDY)
    assert torch.equal(actual.sequences.cpu(), expected.sequences)
    assert relative_error(torch.stack(actual.logits).cpu(), torch.stack(expected.logits)) < 1e-4

    token = ids[:, :1].cuda()
    gpu.syncs.clear()
    session = compiled._engine.decoder.open(2, 2)
    session.advance(token, ids[:, :1], ids[:, :1] > 0)
    gpu.launches.clear()
    session.advance(token, ids[:, :1])
    assert (gpu.syncs, gpu.captures) == ([], captures + 1) and len(gpu.launches) <= MODELS[family][1]
    listed = [x.name for spec in gpu_specs([compiled._stored])[1] for x in resources._sources(spec, PLATFORMS["sm_90"])]
    assert {name for name in gpu.launches if name.startswith(("decode", "conv", "scan", "rowwise"))} <= set(listed)


@pytest.mark.parametrize(("family", "kernel"), [("gpt_oss", "prefill_2x16_fp32"), ("mamba2", "scan_2x8x16_fp32")])
def test_the_forward_call_runs_on_the_kernels(gpu, family, kernel):
    (model, compiled), (ids, _, mask) = pair(family), padded(5)
    logits = compiled(ids.cuda(), attention_mask=mask.cuda()).logits.cpu()
    assert relative_error(logits[mask], model(ids, attention_mask=mask).logits.detach()[mask]) < 1e-4
    gpu.launches.clear()
    compiled(ids[:1, :1].cuda())
    assert kernel in gpu.launches


def test_a_window_is_restored_without_the_pages_that_it_has_left(gpu, monkeypatch):
    monkeypatch.setattr(graph_session.GraphSession, "piece", 2)
    (model, compiled), (ids, positions, mask) = pair("gpt_oss"), (inputs := padded(131))
    with torch.no_grad():
        cache = model(ids[:, :127], attention_mask=mask[:, :127], position_ids=positions[:, :127]).past_key_values
        expected = model(ids, attention_mask=mask, position_ids=positions).logits
    session = batch_on(graph_session.GraphSession, derive_step(compiled._engine.bound), 2, 131, compiled._engine.slowed)
    session.restore([(x.keys.cuda(), x.values.cuda()) for x in cache.layers], mask[:, :127])
    for start, end in [(127, 128), (128, 131)]:
        assert relative_error(advance(session, inputs, start, end), expected[:, end - 1]) < 1e-4
    assert [bool(page) for page in session.sequences[1].states.pools[0]] == [False, True, True]


def test_a_hybrid_goes_on_from_the_states_of_plain_torch(gpu):
    (model, compiled), inputs = pair("qwen3_5_text"), padded(6)
    plain, session = (
        batch_on(TorchSession, derive_step(compiled._engine.bound), 2, 6),
        compiled._engine.decoder.open(2, 6),
    )
    advance(plain, inputs, 0, 5)
    states = zip(*(x.states.ops for x in plain.sequences), strict=True)
    session.restore([tuple(map(torch.cat, zip(*rows, strict=True))) for rows in states], inputs[2][:, :5])
    expected = model(inputs[0], position_ids=inputs[1], attention_mask=inputs[2]).logits.detach()[:, -1]
    assert relative_error(advance(session, inputs, 5, 6), expected) < 1e-4


def test_a_session_whose_state_was_half_advanced_refuses_to_go_on(gpu, monkeypatch):
    session, inputs, recur = pair("mamba2")[1]._engine.decoder.open(2, 4), padded(4), recurrence.recur
    advance(session, inputs, 0, 2)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(recurrence, "recur", lambda *args: (recur(*args), 1 / 0))
        advance(session, inputs, 2, 4)
    with pytest.raises(QCompileError, match="earlier call failed"):
        advance(session, inputs, 2, 4)


def test_a_run_whose_kernel_fails_is_captured_as_torchs_ops(gpu, monkeypatch):
    def check(spec, *_):
        raise KernelBuildError("a test")

    monkeypatch.setattr(rowwise, "check", check)
    (model, compiled), inputs, slowed = pair("mamba2"), padded(4), Slowdowns()
    with pytest.warns(QCompileWarning, match="row-wise ops: a test"):
        session = batch_on(graph_session.GraphSession, derive_step(compiled._engine.bound), 2, 4, slowed)
    logits = [advance(session, inputs, at, at + 1) for at in range(4)][-1]
    assert relative_error(logits, model(inputs[0], attention_mask=inputs[2]).logits.detach()[:, -1]) < 1e-4
    assert list(slowed) == ["a kernel for row-wise ops"]
