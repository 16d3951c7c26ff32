"""The native step, against the same graph run by torch and against the original models."""

import dataclasses
import functools

import pytest
import torch
from models import FAMILIES, language_model, relative_error, tokens
from sessions import batch_on

import qcompile
from qcompile.codegen.cpu.toolchain import chosen_isa
from qcompile.errors import KernelBuildError
from qcompile.ir.ops import aten
from qcompile.ir.program import copy_graph
from qcompile.runtime.cpu.session import NativeSession
from qcompile.runtime.step import derive_step
from qcompile.runtime.torch_session import TorchSession


def step_of(model, scheme="float", **options):
    return derive_step(qcompile.compile(model, scheme, **{"kernels": "cpp", "rotate": ()} | options)._engine.bound)


@functools.cache
def llama_step():
    return step_of(language_model("llama"), qcompile.Scheme(4, 16))


def wide_model():
    """Heads of 64 channels with a soft cap, in a layer with a window and in one without."""
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64, "query_pre_attn_scalar": 64}
    return language_model("gemma2", sliding_window=300, max_position_embeddings=512, attention="eager", **sizes)


@functools.cache
def wide_step():
    return step_of(wide_model(), qcompile.Scheme(4, 16))


def run(kind, step, ids, cuts, mask=None, first_position=0):
    """The logits after each of the calls that feed `ids` up to the next cut."""
    positions = (torch.ones_like(ids) if mask is None else mask).cumsum(1).sub(1).clamp(min=0) + first_position
    session, logits = batch_on(kind, step, *ids.shape), []
    for start, end in zip([0, *cuts], cuts, strict=False):
        padding = mask[:, start:end] if mask is not None and not mask[:, start:end].all() else None
        logits.append(session.advance(ids[:, start:end], positions[:, start:end], padding).clone())
    return torch.stack(logits, 1)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_matches_the_original(family):
    model, ids, cuts = language_model(family), tokens(3, 80), [66, 67, 68, 79, 80]
    mask = torch.arange(80) >= torch.tensor([0, 3, 65])[:, None]
    positions = mask.cumsum(1).sub(1).clamp(min=0)
    with torch.no_grad():
        expected = model(ids, attention_mask=mask.long(), position_ids=positions).logits[:, torch.tensor(cuts) - 1]
    torch.testing.assert_close(run(NativeSession, step_of(model), ids, cuts, mask), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("window", [None, 300])
def test_long_prompts_and_every_cache_type(target, window):
    """Several chunks, several segments of keys, a head width that fills no vector, and seven heads to a key head."""
    sizes = {"num_attention_heads": 7, "num_key_value_heads": 1, "head_dim": 22, "max_position_embeddings": 1024}
    step = step_of(language_model("mistral", sliding_window=window, **sizes))
    ids, cuts = tokens(2, 645), [639, 640, 641, 645]
    mask = torch.arange(645) >= torch.tensor([0, 400])[:, None]
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.float16, 5e-5), (torch.bfloat16, 3e-4)):
        typed = dataclasses.replace(step, cache_dtype=dtype)
        actual, expected = (run(kind, typed, ids, cuts, mask) for kind in (NativeSession, TorchSession))
        assert relative_error(actual, expected) < tolerance


def test_quantized_and_rotated():
    options = {"method": "rtn", "rotate": ("online", "R2", "R4"), "exact_activations": True}
    step, ids = step_of(language_model("llama"), qcompile.Scheme(3, 32), **options), tokens(2, 12)
    actual, expected = (run(kind, step, ids, [9, 10, 12]) for kind in (NativeSession, TorchSession))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_clipping_and_interleaved_rope():
    """Ops that the common families do not have: clamp, stack, neg and strided slices."""
    for model in (language_model("olmo", clip_qkv=0.5), language_model("cohere")):
        ids = tokens(2, 9)
        with torch.no_grad():
            expected = model(ids).logits[:, 7:]
        torch.testing.assert_close(run(NativeSession, step_of(model), ids, [8, 9]), expected, atol=1e-4, rtol=1e-4)


def test_the_thread_count_changes_no_bit():
    ids, before, results = tokens(1, 400), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 5):
            torch.set_num_threads(threads)
            results.append(run(NativeSession, llama_step(), ids, [398, 399, 400]))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize("kv_bits", [16, 8, 4])
def test_a_rounded_cache_gives_the_same_bits_however_a_text_is_cut(kv_bits, request):
    """Tokens are prefilled, decoded alone or verified a few at a time, with their keys shared among the threads."""
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    step, ids = wide_step(), tokens(1, 420)
    layers = tuple(dataclasses.replace(x, cache_bits=kv_bits % 16) for x in step.layers)
    step, mask = dataclasses.replace(step, layers=layers), torch.arange(420)[None] % 150 != 5
    whole = torch.cat([run(NativeSession, step, ids[:, :end], [end], mask) for end in (321, 420)], 1)
    torch.set_num_threads(3)
    cut = run(NativeSession, step, ids, [1, 3, 250, 259, 318, 320, 321, 380, 396, 400, 407, 420], mask)
    assert torch.equal(cut[:, [6, -1]], whole)


def test_16_bit_integers_stand_in_for_a_float_cache_only_beside_rounded_linears():
    step, ids, cuts = wide_step(), tokens(2, 330), [320, 321, 330]
    exact = step_of(wide_model(), qcompile.Scheme(4, 16), exact_activations=True)
    has_shorts = "avx2" in chosen_isa().features
    sizes = [NativeSession(x, 64)._native.window_bytes for x in (step, exact)]
    assert sizes == [64 * 2 * (4 * 64 + 4 if has_shorts else 8 * 64), 64 * 2 * 8 * 64]
    # Beside rounded linears any small change rounds their inputs anew, so the cache's own error is taken without them.
    layers = tuple(dataclasses.replace(x, cache_bits=16 * has_shorts) for x in exact.layers)
    steps = exact, dataclasses.replace(exact, layers=layers), step
    expected, shorts, rounded = (run(NativeSession, x, ids, cuts) for x in steps)
    assert 10 * relative_error(shorts, expected) < relative_error(rounded, expected) < 0.02


def test_positions_past_the_capacity():
    step, ids = step_of(language_model("gpt2")), tokens(2, 6)
    actual, expected = (run(kind, step, ids, [4, 5, 6], first_position=90) for kind in (NativeSession, TorchSession))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_a_node_with_no_instruction_is_named():
    step = llama_step()
    graph = copy_graph(step.module.graph)
    (logits,) = graph.output_node().all_input_nodes
    with graph.inserting_after(logits):
        odd = graph.call_function(aten.erfc.default, (logits,))
    odd.meta = logits.meta
    graph.output_node().replace_input_with(logits, odd)
    with pytest.raises(KernelBuildError, match="erfc"):
        NativeSession(dataclasses.replace(step, module=torch.fx.GraphModule(step.module, graph)), 4)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_steps_on_reused_tensors_give_the_bits_of_separate_calls(family):
    step = llama_step() if family == "llama" else step_of(language_model(family))
    ids, positions = tokens(2, 128), torch.arange(128).repeat(2, 1)
    expected = run(NativeSession, step, ids, list(range(50, 129)))
    batch, (token, position), buffers = batch_on(NativeSession, step, 2, 50), torch.zeros(2, 2, 1).long(), []
    batch.advance(ids[:, :50], positions[:, :50])
    for slot in [*range(50, 70), *range(60, 80), *range(78, 128)]:  # over a page's end, and twice back
        batch.go_back(slot)
        token[:], position[:] = ids[:, slot, None], slot
        buffers.append(logits := batch.step(token, position))
        assert torch.equal(logits, expected[:, slot - 49]) and batch.length == slot + 1
    assert len({x.data_ptr() for x in buffers}) < 20  # most took the short cut

    batch.go_back(100)
    batch.step(token, position)
    with pytest.raises(qcompile.QCompileError, match="outside the embedding table"):
        batch.step(token.fill_(10**6), position)
    assert batch.length == 101
