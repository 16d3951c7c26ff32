"""Each kind of attention has a step: the original's tokens, and the native kernel on long texts."""

import copy
import functools

import pytest
import torch
from graphs import error_against, inputs_for
from models import language_model, relative_error, tokens
from sessions import assert_drafts_change_nothing, batch_on

import qcompile
from qcompile.ir.interpreter import run
from qcompile.ir.nodes import args_of
from qcompile.ir.ops import qc
from qcompile.ir.program import shape_of
from qcompile.passes.order import Stage, passes_of, run_passes
from qcompile.passes.recipe import Recipe, Rotation
from qcompile.runtime.bind import Kernels, Machine, bind
from qcompile.runtime.cpu import NativeSession
from qcompile.runtime.step import derive_step
from qcompile.runtime.step_graph import cached_attention
from qcompile.runtime.torch_session import TorchSession

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ALTERNATING = ["sliding_attention", "full_attention"]
LONG = {"short_factor": [1.0] * 6, "long_factor": [4.0] * 6, "rope_type": "longrope", "rope_theta": 100.0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}
MODELS = {
    "gpt_oss": EXPERTS | {"sliding_window": 5, "layer_types": ALTERNATING},
    "bloom": {"num_attention_heads": 6, "num_hidden_layers": 1},
    "falcon": {"alibi": True, "num_hidden_layers": 1},
    "mpt": {"num_hidden_layers": 1, "max_seq_len": 1024},
    "llama4_text": EXPERTS
    | {"attention_chunk_size": 7, "no_rope_layers": [1, 0], "floor_scale": 4, "attn_scale": 1.0}
    | {"intermediate_size_mlp": 64, "num_experts_per_tok": 1, "moe_layers": [1]},
    "phi3": {"rope_parameters": LONG, "original_max_position_embeddings": 16, "num_hidden_layers": 1},
    "deepseek_v3": {},
    "glm_moe_dsa": {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8}
    | {"qk_nope_head_dim": 8, "v_head_dim": 8, "mlp_layer_types": ["dense"] * 2, "indexer_types": ["full", "shared"]}
    | {"index_topk": 6, "index_n_heads": 2, "index_head_dim": 16},
    "gemma4_text": {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ALTERNATING * 2}
    | {"sliding_window": 5, "head_dim": 16, "global_head_dim": 32}
    | {"vocab_size_per_layer_input": 101, "hidden_size_per_layer_input": 16},
}
GREEDY = {"do_sample": False, "eos_token_id": None, "output_logits": True, "return_dict_in_generate": True}


@functools.cache
def pair(family):
    model = language_model(family, **MODELS[family], max_position_embeddings=1024)
    return model, qcompile.compile(model, "float", kernels="cpp")


def step_of(family):
    return derive_step(pair(family)[1]._engine.bound)


@pytest.mark.parametrize("family", MODELS)
def test_greedy_tokens_are_the_originals_and_each_step_runs_one_position(family, steps):
    (model, compiled), ids, steps[:] = pair(family), tokens(3, 11), []
    mask = (torch.arange(11) >= torch.tensor([0, 3, 9])[:, None]).long()
    expected, actual = (x.generate(ids, attention_mask=mask, max_new_tokens=12, **GREEDY) for x in (model, compiled))
    assert torch.equal(actual.sequences, expected.sequences)
    assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4
    again = [17] if family == "phi3" else [1]  # LongRoPE changes every key as the text passes 16 tokens
    assert [count for kind, count in steps if kind is NativeSession] == [11, *[1] * 5, *again, *[1] * 5]
    if compiled._engine.decoder.session(1).is_exact:
        assert_drafts_change_nothing(compiled, steps, input_ids=ids[:1, :7])
    else:
        assert family == "glm_moe_dsa"


@pytest.mark.parametrize("family", ["gpt_oss", "bloom", "mpt", "llama4_text", "gemma4_text"])
@pytest.mark.parametrize("kind", [NativeSession, TorchSession])
def test_a_long_text_with_holes_outlives_its_windows_pages(family, kind):
    model, ids = pair(family)[0], tokens(2, 700)
    mask = torch.ones_like(ids)
    mask[1, :70] = mask[1, 300:303] = mask[0, 690:693] = 0
    positions, cuts = (mask.cumsum(1) - 1) * mask, [200, 201, 697, 698, 700]
    with torch.no_grad():
        expected = model(ids, attention_mask=mask, position_ids=positions).logits
    session = batch_on(kind, step_of(family), 2, 700)
    for start, end in zip([0, *cuts], cuts, strict=False):
        logits = session.advance(*(x[:, start:end] for x in (ids, positions, mask)))
        assert relative_error(logits, expected[:, end - 1]) < 2e-4


@pytest.mark.parametrize(("kind", "threads"), [(NativeSession, 1), (NativeSession, 3), (TorchSession, 1)])
def test_sparse_attention_chooses_the_originals_keys_even_among_ties(kind, threads, request):
    """From 64 times `index_topk` tokens on, torch finds the highest scores in another way, with other ties."""
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    model, step, ids, cache = pair("glm_moe_dsa")[0], step_of("glm_moe_dsa"), tokens(2, 400), None
    assert [(x.kv_heads, x.value_width) for x in step.layers] == [(1, 16), (1, 16), (1, 0)]  # latents, and one indexer
    mask = torch.ones_like(ids)
    mask[1, 1:3] = mask[1, 10:140] = mask[0, 300:303] = 0
    positions, cuts, session = (
        mask.cumsum(1) - 1,
        [4, 5, 6, 7, 8, 9, 200, *range(375, 390), 400],
        batch_on(kind, step, 2, 400),
    )
    for start, end in zip([0, *cuts], cuts, strict=False):
        new, at, real = (x[:, start:end] for x in (ids, positions, mask))
        with torch.no_grad():
            expected = model(new, attention_mask=mask[:, :end], position_ids=at, past_key_values=cache)
        cache = expected.past_key_values
        assert relative_error(session.advance(new, at, real), expected.logits[:, -1]) < 1e-4
        if end == 200:
            indexed, *_ = layers = cache.layers
            latents = [(torch.cat([x.keys, x.values], 3), x.keys) for x in layers]
            session = batch_on(kind, step, 2, 400)
            session.restore([(indexed.indexer_keys[:, None],), *latents], mask[:, :end])


@pytest.mark.parametrize("kind", [NativeSession, TorchSession])
def test_a_session_goes_on_from_states_that_were_computed_elsewhere(kind):
    (model, _), ids, mask = pair("gpt_oss"), tokens(2, 71), torch.arange(71) >= torch.tensor([[0], [4]])
    positions = (mask.cumsum(1) - 1) * mask
    with torch.no_grad():
        cache = model(ids[:, :70], attention_mask=mask[:, :70], position_ids=positions[:, :70]).past_key_values
        expected = model(ids, attention_mask=mask, position_ids=positions).logits[:, -1]
    session = batch_on(kind, step_of("gpt_oss"), 2, 71)
    session.restore([(layer.keys, layer.values) for layer in cache.layers], mask[:, :70])
    assert relative_error(session.advance(ids[:, 70:], positions[:, 70:]), expected) < 1e-4


def test_a_window_keeps_only_its_window_and_shared_layers_keep_nothing():
    step = step_of("gemma4_text")
    assert step.owners == (0, 1, 0, 1)
    full = step.layers[1].kv_heads * 2 * 32 * 4  # bytes for each token, in the one layer that sees them all
    short, long = (NativeSession(step, 1).bytes_for(capacity) for capacity in (512, 1024))
    assert full * 512 <= long - short < 1.05 * full * 512


@pytest.mark.parametrize(("family", "bits"), [("gemma4_text", 8), ("deepseek_v3", 0)])
def test_rounding_the_cache_keeps_shared_keys_shared_and_a_latent_a_latent(family, bits):
    program, plain = pair(family)[1]._engine.bound.program.copy(), step_of(family)
    recipe = Recipe(qcompile.Scheme(kv_bits=8), rotations=frozenset({Rotation.R3}))
    run_passes(program, recipe, passes_of(Stage.FLOAT, Stage.ROUNDING))
    step = derive_step(bind(program, Machine(kernels=Kernels.REFERENCE)))
    assert step.owners == plain.owners
    assert [(x.kv_heads, x.cache_bits) for x in step.layers] == [(x.kv_heads, bits) for x in plain.layers]
    assert any("latent" in skip.why for skip in program.report.skipped) == (not bits)


@pytest.mark.parametrize("act_order", ["static", "group"])
def test_latent_attention_caches_the_latent_and_computes_what_the_artifact_holds(act_order, tmp_path):
    model, ids = language_model("deepseek_v3", num_hidden_layers=1, kv_lora_rank=32, v_head_dim=24), tokens(2, 9)
    settings = {"method": "gptq", "act_order": act_order, "rotate": ("online", "R2"), "exact_activations": True}
    compiled = qcompile.compile(model, qcompile.Scheme(4, 16), calibration=tokens(4, 32), **settings)
    step, program = derive_step(compiled._engine.bound), compiled._stored
    (attention,) = step.module.graph.find_nodes(op="call_function", target=cached_attention)
    layer = step.layers[args_of(attention)[3]]
    assert (layer.kv_heads, layer.key_width, layer.value_width) == (1, 32 + 8, 32)
    assert compiled.report.rotations["R2"] == 1
    inputs = inputs_for(program, ids)
    assert (
        relative_error(batch_on(NativeSession, step, 2, 9).advance(ids, inputs[2]), run(program, inputs)[0][:, -1])
        < 1e-3
    )
    compiled.save(tmp_path)
    assert torch.equal(qcompile.load(tmp_path, exact_activations=True)(ids).logits, compiled(ids).logits)


def test_dynamic_rope_runs_the_step_until_its_frequencies_start_to_move():
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 4.0}
    model, ids = language_model(num_hidden_layers=1, max_position_embeddings=20, rope_parameters=rope), tokens(2, 24)
    compiled = qcompile.compile(model, "float", kernels="cpp")
    assert type(compiled._engine.decoder.first_phase.session(20)) is NativeSession
    for length in (8, 16):
        expected = copy.deepcopy(model).generate(ids[:, :length], max_new_tokens=12, **GREEDY)
        actual = compiled.generate(ids[:, :length], max_new_tokens=12, **GREEDY)
        assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4
        assert any("for some calls" in skip.what for skip in compiled.report.skipped) == (length == 16)
    assert relative_error(compiled(ids).logits, model(ids).logits.detach()) < 1e-4


@pytest.mark.parametrize(("family", "r1", "r2"), [("gpt_oss", 1, 2), ("llama4_text", 1, 2), ("gemma4_text", 0, 2)])
def test_rotations_and_scales_reach_as_far_as_the_algebra_allows(family, r1, r2):
    model, compiled = pair(family)
    program = compiled._engine.bound.program.copy()
    recipe = Recipe(scale=True, rotations=frozenset({Rotation.R1, Rotation.R2, Rotation.R4}))
    run_passes(program, recipe, passes_of(Stage.RESIDUAL, Stage.FLOAT))
    assert (program.basis_changes["R1"], program.basis_changes["R2"]) == (r1, r2)
    assert program.basis_changes["R4"] and program.basis_changes["scaling"]
    assert error_against(model, program) < 1e-4
    chosen = {shape_of(node)[1] for node in program.find(qc.float_experts.default)}
    assert chosen <= {MODELS[family].get("num_experts_per_tok")}
