"""Models with a causal convolution or a scan: one graph, rotated and scaled, with a step that runs natively."""

import functools
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from graphs import Function, canonical, error_against, ops_of
from models import language_model, relative_error, tokens
from sessions import assert_drafts_change_nothing
from torch import nn

import qcompile
from qcompile import QCompileWarning, Scheme
from qcompile.frontend.capture import CaptureError, capture_empty_language_model
from qcompile.ir.ops import qc
from qcompile.passes.canonicalize.recurrences import causal_conv
from qcompile.passes.canonicalize.rewriting import apply_rules
from qcompile.runtime.cpu.session import NativeSession

pytestmark = [pytest.mark.filterwarnings("error::qcompile.QCompileWarning"), pytest.mark.traces]
GREEDY = {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}
STEPS = {"return_dict_in_generate": True, "output_logits": True}
ONE_LAYER = {"num_hidden_layers": 1}
FAMILIES = {"lfm2": {}, "qwen3_5_text": {}, "qwen3_next": {}, "granitemoehybrid": {}}
FAMILIES |= {"mamba2": ONE_LAYER, "mamba": ONE_LAYER}


def padded(length):
    mask = (torch.arange(length) >= torch.tensor([[0], [length // 2]])).long()
    return {"input_ids": tokens(2, length) * mask, "attention_mask": mask}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_rotated_and_scaled_model_generates_the_originals_tokens_natively(family, steps):
    model, prompt = language_model(family, **FAMILIES[family]), padded(70)
    q = qcompile.compile(model, "float", rotate=("R1", "R2", "R4"), method="awq", calibration=[tokens(2, 8)])
    assert q._own is None and q.report.rotations["R1"] == 1 and q.report.rotations["R4"] >= len(model.base_model.layers)
    assert q.report.scaled_spaces and not [skip for skip in q.report.skipped if skip.what.startswith("R1")]

    steps.clear()
    actual, expected = (x.generate(**prompt, **GREEDY, **STEPS) for x in (q, model))
    assert torch.equal(actual.sequences, expected.sequences)
    assert steps == [(NativeSession, count) for count in (62, 8, 1, 1, 1, 1, 1)]
    assert relative_error(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4
    real = prompt["attention_mask"].bool()
    assert relative_error(q(**prompt).logits[real], model(**prompt).logits.detach()[real]) < 1e-4
    assert_drafts_change_nothing(q, steps, input_ids=tokens(1, 5))


def test_a_16_bit_model_learns_its_scales_and_is_saved(tmp_path, monkeypatch):
    monkeypatch.setattr("qcompile.passes.learn_scales._STEPS", 4)
    model, ids = language_model("mamba2", dtype=torch.bfloat16, **ONE_LAYER), tokens(2, 9)
    settings = {"calibration": list(tokens(8, 16).split(1)), "method": "rtn", "rotate": ("online",), "learn": "scales"}
    q = qcompile.compile(model, Scheme(8, 16), kernels="reference", **settings)
    assert relative_error(q(ids).logits, model(ids).logits.detach()) < 0.05
    q.save(tmp_path)
    assert torch.equal(qcompile.load(tmp_path, kernels="reference").generate(ids, **GREEDY), q.generate(ids, **GREEDY))


def test_a_limit_on_the_steps_is_kept_as_the_original_keeps_it():
    """transformers applies it to a whole sequence, but not to one more token."""
    model = language_model("mamba2", time_step_limit=(0.5, 100.0), **ONE_LAYER)
    q = qcompile.compile(model, "float", kernels="reference")
    assert relative_error(q(tokens()).logits, model(tokens()).logits.detach()) < 1e-4
    actual, expected = (torch.stack(x.generate(tokens(), **GREEDY, **STEPS).logits) for x in (q, model))
    assert relative_error(actual, expected) < 1e-4


def source_of(model):
    return sys.modules[type(model).__module__]


def test_a_scan_that_computes_something_else_is_not_swapped(monkeypatch):
    model = language_model("mamba2", **ONE_LAYER)
    own = source_of(model).mamba2_chunk_scan

    @functools.wraps(own)
    def slower(hidden_states, dt, rates, *args, **kwargs):
        return own(hidden_states, dt, rates * 0.99, *args, **kwargs)

    monkeypatch.setattr(source_of(model), "mamba2_chunk_scan", slower)
    with pytest.raises(CaptureError, match="mamba2_chunk_scan gives other values"):
        capture_empty_language_model(model)
    assert source_of(model).mamba2_chunk_scan is slower


def test_the_swap_is_not_seen_by_other_threads_and_does_not_stay():
    model, other = (language_model("mamba2", **ONE_LAYER) for _ in range(2))
    before, ops = dict(vars(source_of(model))), []

    def run_other():
        with torch.profiler.profile() as profile:
            other(tokens(), use_cache=False)
        ops.extend(event.name for event in profile.events())

    def meanwhile(*_):
        (thread := threading.Thread(target=run_other)).start()
        thread.join()

    model.backbone.norm_f.register_forward_hook(meanwhile)
    assert capture_empty_language_model(model).find(qc.scan.default)
    assert "aten::cumsum" in ops and "qcompile::scan" not in ops
    assert all(vars(source_of(model))[name] is value for name, value in before.items())


def test_capture_does_not_call_an_installed_gpu_kernel(monkeypatch):
    from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback

    def on_a_gpu(*args, **kwargs):
        raise RuntimeError("Expected a CUDA tensor")

    model = language_model("lfm2", layer_types=["conv"], **ONE_LAYER)
    expected, plain = model(tokens(), use_cache=False).logits.detach(), source_of(model).causal_conv1d_fn.__wrapped__
    monkeypatch.setattr(sys.modules[__name__], "convolve", on_a_gpu, raising=False)
    fused = use_kernel_func_from_hub_with_fallback("convolve", __name__)(plain)
    monkeypatch.setattr(source_of(model), "causal_conv1d_fn", fused)
    with pytest.raises(RuntimeError, match="CUDA"):
        model(tokens(), use_cache=False)
    assert relative_error(qcompile.compile(model, "float", kernels="reference")(tokens()).logits, expected) < 1e-4


def test_a_loop_over_positions_stops_the_trace_in_its_first_layer():
    model, reached = language_model("recurrent_gemma"), []
    model.model.layers[1].register_forward_pre_hook(lambda *_: reached.append(True))
    with pytest.raises(CaptureError, match="fixes this model's length at the example's, in RecurrentGemmaRglru"):
        capture_empty_language_model(model)
    assert not reached


def test_a_model_with_an_unknown_state_keeps_its_own_generate():
    model, ids, lengths = language_model("llama", **ONE_LAYER), tokens(1, 5), []

    def unknown(module, args, y):
        lengths.append(y.shape[1])
        return y + 0 * y.cumsum(1)

    model.model.layers[0].mlp.register_forward_hook(unknown)
    q, expected = qcompile.compile(model, "float", kernels="reference"), model.generate(ids, **GREEDY)
    assert any("generate, since node cumsum" in skip.what for skip in q.report.skipped)
    with pytest.warns(QCompileWarning, match="cumsum.* the model's own runs"):
        assert torch.equal(q.generate(ids, **GREEDY), expected) and lengths[-12:] == [5, 1, 1, 1, 1, 1] * 2


@pytest.mark.parametrize("has_shift", [False, True])
def test_a_gain_folds_past_a_mask_but_a_shift_does_not(has_shift):
    parts = {"first": nn.Linear(4, 8), "norm": nn.LayerNorm(8, bias=has_shift), "last": nn.Linear(8, 4)}
    model = Function(lambda m, x, mask: m.last(m.norm(m.first(x)) * mask[..., None]), **parts)
    inputs = torch.randn(2, 9, 4), torch.rand(2, 9).round()
    q = qcompile.compile(model, "float", example_inputs=inputs, rotate="R1", kernels="reference")
    assert q.report.rotations["R1"] == (not has_shift) and relative_error(q(*inputs), model(*inputs).detach()) < 1e-5


def test_a_split_at_indices_becomes_slices():
    def split(module, x):
        whole, _ = module.linear(x).tensor_split([x.shape[1]], 1)
        return torch.cat(whole.tensor_split([2, -3, 50], -1)[::-1], -1)

    model, x = Function(split, linear=nn.Linear(4, 8)), torch.randn(2, 9, 4)
    assert "tensor_split" not in ops_of(program := canonical(model, x)) and error_against(model, program, x) < 1e-6


class Convolution(nn.Module):
    def __init__(self, spelling, **settings):
        super().__init__()
        self.spelling, self.conv = spelling, nn.Conv1d(6, 6, 3, **{"groups": 6} | settings)

    def forward(self, x):
        return self.spelling(self.conv, x.mT).mT


@pytest.mark.parametrize(
    ("spelling", "settings", "is_causal"),
    [
        (lambda conv, x: conv(F.pad(x, (2, 0))), {}, True),
        (lambda conv, x: conv(x)[..., : x.shape[2]], {"padding": 4, "dilation": 2, "bias": False}, True),
        (lambda conv, x: conv(x)[..., 2:], {"padding": 2}, False),
        (lambda conv, x: conv(F.pad(x, (2, 0), value=1.0)), {}, False),
        (lambda conv, x: conv(F.pad(x, (2, 0))), {"groups": 3}, False),
    ],
)
def test_a_convolution_is_matched_only_if_it_is_causal_and_depthwise(spelling, settings, is_causal):
    model, x = Convolution(spelling, **settings), torch.randn(2, 9, 6)
    program = canonical(model, x)
    assert not program.find(qc.causal_conv.default)  # with no decode step to gain, torch's is the faster
    apply_rules(program.graph, [causal_conv])
    assert len(program.find(qc.causal_conv.default)) == is_causal and error_against(model, program, x) < 1e-5
