"""The decode loop on a GPU, real or simulated, over a table of logits. transformers' own loop is the reference."""

import threading
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers
from gpu.devices import real_or_simulated
from gpu.simulated import simulated
from models import VOCABULARY
from tokenizer import tiny_tokenizer
from transformers.modeling_outputs import CausalLMOutput

from qcompile import QCompileError
from qcompile.ir.language import LanguageModel
from qcompile.runtime.generate import Decoder, generate
from qcompile.runtime.session import DRAWING
from qcompile.runtime.text_sessions import UncachedSession
from qcompile.runtime.transfer import upload

GPU = torch.device("cuda", 0)
CONTEXT = 80
PROMPT = torch.tensor([[5, 6, 7, 8], [0, 0, 9, 10], [0, 11, 12, 13]])  # padded on the left
OUTPUTS = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}


class Table(transformers.PreTrainedModel, transformers.GenerationMixin):
    """The logits depend on the last token and its position. They are whole quarters, so that many of them tie."""

    def __init__(self):
        super().__init__(transformers.PretrainedConfig(vocab_size=VOCABULARY, num_hidden_layers=1))
        values = torch.randn(VOCABULARY + CONTEXT, VOCABULARY, generator=torch.Generator().manual_seed(0))
        values[:, 0] = -9  # the pad token is never chosen
        self.table = torch.nn.Parameter((values * 4).round() / 4, requires_grad=False)

    def forward(self, input_ids, position_ids, attention_mask=None, **unused):
        return CausalLMOutput(logits=self.table[input_ids] + self.table[VOCABULARY + position_ids])


class TableSession(UncachedSession):
    def __init__(self, model, log):
        super().__init__(model, model.device)
        self.log = log

    def _run_rectangle(self, sequences, new, keep):
        self.log.append("step")
        return self._forward(*(upload(x[:, -1], self.device) for x in new[:2])).logits


@pytest.fixture
def gpu():
    with real_or_simulated() as device:
        yield device


@pytest.fixture
def counted():
    with simulated("sm_90") as device:
        yield device


def prepared(device=GPU, log=None, model=None, rows=3):
    """`generate` for the table, with all that it needs already on the device."""
    model, ids = (model or Table()).to(device), PROMPT[:rows].to(device)
    log = [] if log is None else log
    decoder = Decoder(LanguageModel(VOCABULARY, CONTEXT), model.device, lambda _: TableSession(model, log))
    defaults, inputs = {"max_new_tokens": 12, "pad_token_id": 0}, {"input_ids": ids, "attention_mask": ids != 0}
    return lambda **settings: generate(decoder, defaults, **inputs | settings)


def reference(**settings):
    """The simulated device draws as a CPU does, so there transformers can run on the CPU, which is faster."""
    device = GPU if torch.version.cuda or torch.version.hip else "cpu"
    ids, settings = PROMPT.to(device), {"max_new_tokens": 12, "pad_token_id": 0, "use_cache": False} | settings
    with pytest.MonkeyPatch.context() as patch:
        if device == "cpu":  # CUDA's sort is stable for more than 32 values, even when it is not asked to be
            patch.setattr(torch, "sort", partial(torch.sort, stable=True))
        return Table().to(device).generate(ids, attention_mask=(ids != 0).long(), **settings)


def streamer(log):
    return SimpleNamespace(put=lambda ids: log.append(ids.tolist()), end=lambda: log.append("end"))


GREEDY = prepared("cpu")()[:, 4:].tolist()
A, B, C = GREEDY
EARLY_ENDS = [A[1], B[4], C[2]]
SETTINGS = {
    "greedy": {},
    "one row stops": {"eos_token_id": A[2]},
    "all rows stop": {"eos_token_id": [*EARLY_ENDS, VOCABULARY + 5]},
    "the stop token pads": {"eos_token_id": A[2], "pad_token_id": None},
    "min_new_tokens": {"eos_token_id": EARLY_ENDS, "min_new_tokens": 4},
    "suppress_tokens": {"suppress_tokens": [A[1], B[2]], "begin_suppress_tokens": [C[0]]},
    "no_repeat_ngram_size": {"no_repeat_ngram_size": 1},
    "stopping_criteria": {"stopping_criteria": [lambda ids, _, **__: ids[:, -1] == A[2]], "eos_token_id": B[5]},
    "stop_strings": {"stop_strings": tiny_tokenizer().decode(A[1:3]), "tokenizer": tiny_tokenizer(), "eos_token_id": 2},
    "sampled": {"do_sample": True, "eos_token_id": list(range(20, 30))},
    "temperature": {"do_sample": True, "temperature": 0.6, "top_k": 0},
    "top_k": {"do_sample": True, "top_k": 5, "num_return_sequences": 2},
    "top_p": {"do_sample": True, "top_k": 0, "top_p": 0.6},
    "top_p of 0": {"do_sample": True, "top_p": 0.0},
    "all filters": {"do_sample": True, "temperature": 1.7, "top_k": 20, "top_p": 0.9, "min_p": 0.3},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_tokens_scores_and_streams_are_transformers(gpu, name):
    results, logs = [], ([], [])
    for run, log in zip((reference, prepared()), logs, strict=True):
        torch.manual_seed(7)
        results.append(run(**SETTINGS[name], **OUTPUTS, streamer=streamer(log)))
    expected, actual = results
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert actual.sequences.is_cuda and actual.sequences.is_contiguous()
    assert (actual.sequences[:, 4:].tolist() == GREEDY) == (name == "greedy")
    assert logs[0] == logs[1]
    for kind in ("scores", "logits"):
        torch.testing.assert_close([x.cpu() for x in actual[kind]], [x.cpu() for x in expected[kind]])


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0},
        {"eos_token_id": A[2], "pad_token_id": -100},
        {"eos_token_id": A[2], "pad_token_id": VOCABULARY + 7},
        {"stopping_criteria": [lambda ids, _: ids.shape[1] == 7]},
        {"stopping_criteria": [lambda ids, _: (ids[:, -1] == A[2]).int().cpu()], "eos_token_id": 2},
        {"stopping_criteria": [lambda ids, _: ids[:, -1] == A[2]]},
        {"logits_processor": [lambda ids, scores: -scores.half()]},
        {"max_time": 1e-9},
        {"max_new_tokens": 1},
        {"input_ids": PROMPT.flip(1), "attention_mask": PROMPT.flip(1) != 0},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_where_transformers_differs_the_results_are_those_of_a_cpu(gpu, settings):
    expected, actual = (prepared(device)(**settings, **OUTPUTS) for device in ("cpu", GPU))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    assert actual.sequences.is_cuda == ("input_ids" not in settings)
    torch.testing.assert_close([x.cpu() for x in actual.scores], list(expected.scores))


def test_an_early_end_leaves_the_random_state_that_transformers_does(gpu):
    settings = {"do_sample": True, "eos_token_id": list(range(20, 50))}
    results = []
    for run in (reference, prepared()):
        torch.manual_seed(3)
        results.append([run(**settings).tolist() for _ in range(2)])
    assert results[0] == results[1] and len(results[0][0][0]) < 16


@pytest.mark.parametrize(
    ("settings", "value", "message"),
    [
        ({}, torch.nan, "The logits hold a NaN"),
        ({"do_sample": True}, torch.nan, "No token can be sampled"),
        ({"do_sample": True, "top_p": 0.5, "min_p": 0.1}, torch.nan, "No token can be sampled"),
        ({"do_sample": True, "top_p": 0.5, "top_k": 0}, torch.inf, "No token can be sampled"),
        ({"do_sample": True, **OUTPUTS}, -torch.inf, "No token can be sampled"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", GPU], ids=str)
def test_bad_logits_are_an_error_after_the_tokens_before_them(gpu, device, settings, value, message):
    model, log = Table(), []
    model.table[VOCABULARY + 6, slice(None) if value < 0 else 17] = value  # only the longest row gets here
    with pytest.raises(QCompileError, match=message):
        prepared(device, model=model)(**settings, streamer=streamer(log))
    assert len(log) == 1 + 3 + 1 and log[-1] == "end"


def test_bad_logits_in_the_step_past_the_end_are_no_error(gpu):
    model = Table()
    model.table[VOCABULARY + 6] = torch.nan
    assert prepared(model=model, rows=1)(eos_token_id=A[2])[0, 4:].tolist() == A[:3]


@pytest.mark.parametrize("lag", [0, 5])
def test_the_gpu_is_one_step_ahead_of_the_streamer_however_slow_it_is(counted, lag):
    counted.lag, log = lag, []
    prepared(log=log, rows=1)(eos_token_id=A[2], streamer=streamer(log))
    assert log == [PROMPT[:1].tolist(), "step", "step", A[:1], "step", A[1:2], "step", A[2:3], "end"]
    log.clear()
    prepared(log=log, rows=1)(max_new_tokens=3)
    assert log == ["step"] * 3


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True},
        {"do_sample": True, "top_p": 0.9, "min_p": 0.05, "temperature": 0.7, **OUTPUTS},
        {"repetition_penalty": 1.2, "min_new_tokens": 1, "stopping_criteria": [lambda ids, _: ids[:, -1] < 0]},
    ],
    ids=lambda settings: " ".join(settings),
)
def test_only_reading_the_arguments_blocks(counted, settings):
    model = Table()
    model.table[:, 2] = -20
    model.table[VOCABULARY + 65, 2] = 50  # the longest row ends one token early, and is then padded
    run, stop = prepared(model=model), torch.tensor([2], device=GPU)
    counted.syncs.clear(), counted.polls.clear()
    result = run(max_new_tokens=64, eos_token_id=stop, streamer=streamer([]), **settings)
    assert len(counted.syncs) == 3  # the prompt, its mask, and the stop token
    assert len(counted.polls) == 64  # each while the next step is queued
    assert getattr(result, "sequences", result)[0, 66:].tolist() == [2, 0]


@pytest.mark.parametrize(
    ("settings", "most"), [({}, 3), ({"eos_token_id": 0}, 5), ({"eos_token_id": 0, "do_sample": True}, 12)], ids=str
)
def test_a_token_takes_few_launches(counted, settings, most):
    run, counts = prepared(rows=1), []
    for length in (2, 3):
        counted.launches.clear()
        run(max_new_tokens=length, **settings)
        counts.append(len(counted.launches))
    assert counts[1] - counts[0] <= most + 5  # the table's own step has five
    assert "aten::sort" not in counted.launches


def test_a_draw_waits_for_a_capture_to_begin(gpu):
    thread = threading.Thread(target=prepared(), kwargs={"do_sample": True, "max_new_tokens": 1})
    with DRAWING:
        thread.start()
        thread.join(0.3)
        assert thread.is_alive()
    thread.join()
