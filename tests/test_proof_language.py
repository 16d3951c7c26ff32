"""A compiled language model gives the original's answer on calls unlike the one that it was captured on."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from models import VOCABULARY, language_model, randomize, relative_error, tokens

import qcompile
from qcompile import QCompileError

IDS = tokens(2, 12)
LEFT = (torch.arange(12) >= torch.tensor([[5], [0]])).long()
PACKED = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 0, 1, 2, 3], list(range(12))])
GREEDY = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def compiled(model, **settings):
    return qcompile.compile(model, "float", kernels="reference", **settings)


def reloaded(q, folder, **settings):
    q.save(folder / "artifact")
    return qcompile.load(folder / "artifact", kernels="reference", **settings)


def assert_same(q, model, ids=IDS, **arguments):
    real = arguments.get("attention_mask", torch.ones_like(ids)).bool()
    actual, expected = (x(input_ids=ids, **arguments) for x in (q, model))
    assert actual.logits.shape == expected.logits.shape
    assert relative_error(actual.logits[real], expected.logits[real]) < 1e-4
    if "labels" in arguments:
        torch.testing.assert_close(actual.loss, expected.loss, rtol=1e-4, atol=0)


def assert_same_tokens(q, model, ids=IDS, **arguments):
    assert torch.equal(*(x.generate(input_ids=ids, **GREEDY | arguments) for x in (q, model)))


def is_on_its_graph(q):
    return q.graph_module is not None and not any("own code" in skip.why for skip in q.report.skipped)


def subclassed(forward, family="llama", **members):
    base = language_model(family, num_hidden_layers=1)
    model = type("Subclass", (type(base),), {"forward": forward, **members})(base.config)
    return randomize(model)


def parent(model):
    return super(type(model), model)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_arguments_that_forward_does_not_name_reach_the_model(family):
    model = subclassed(lambda self, input_ids=None, **kwargs: parent(self).forward(input_ids, **kwargs), family)
    q = compiled(model)
    assert_same(q, model, attention_mask=LEFT)
    assert_same(q, model, attention_mask=LEFT, position_ids=PACKED * 3)
    assert q.graph_module is not None
    assert_same_tokens(q, model, attention_mask=LEFT)


@pytest.mark.parametrize("task", ["CAUSAL_LM", None])
def test_a_lora_gets_its_mask_and_positions(task):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type=task, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(language_model(num_hidden_layers=1), config).eval()
    q = compiled(model)
    assert_same(q, model, attention_mask=LEFT, position_ids=PACKED * 3)
    assert_same(q, model, position_ids=PACKED, use_cache=False)
    assert_same_tokens(q, model, attention_mask=LEFT)
    assert is_on_its_graph(q)


@pytest.mark.parametrize(
    "family, changes",
    [
        ("llama", {}),
        ("llama", {"use_cache": False}),
        ("mistral", {}),
        ("opt", {}),
        ("gpt_oss", {"num_local_experts": 4, "num_hidden_layers": 1}),
    ],
)
def test_packed_documents_see_each_other_only_if_they_do_in_the_original(family, changes, tmp_path):
    model = language_model(family, **changes)
    q = reloaded(compiled(model), tmp_path)
    for settings in ({"use_cache": False}, {}, {"use_cache": False, "attention_mask": torch.ones_like(IDS)}):
        assert_same(q, model, position_ids=PACKED, **settings)
    assert_same(q, model, position_ids=PACKED[:1], use_cache=False)
    assert is_on_its_graph(q)


@pytest.mark.parametrize("family", ["roberta", "bert", "opt"])
def test_positions_that_are_left_out_are_the_models_own(family, tmp_path):
    model = language_model(family, **{"is_decoder": True, "pad_token_id": 1} if family != "opt" else {})
    q = reloaded(compiled(model), tmp_path)
    assert_same(q, model)
    assert_same(q, model, IDS.where(LEFT.bool(), 1), attention_mask=LEFT)
    assert_same_tokens(q, model, attention_mask=LEFT)
    assert is_on_its_graph(q)


@pytest.mark.parametrize("family", ["gpt2", "roberta", "llama"])
def test_token_types_mean_what_they_do_to_the_original(family, tmp_path):
    """GPT-2 looks them up in its table of words, RoBERTa has a table for them, and Llama ignores them."""
    model = language_model(family, **{"is_decoder": True} if family == "roberta" else {})
    q, types = reloaded(compiled(model), tmp_path), IDS % 2
    assert_same(q, model, token_type_ids=types, attention_mask=LEFT, labels=IDS)
    assert is_on_its_graph(q)
    q = qcompile.compile(model, "W8A16", rotate=["R1"])
    actual, expected = (x(IDS, token_type_ids=types, logits_to_keep=3).logits for x in (q, model))
    assert relative_error(actual, expected) < 0.03


def test_token_types_that_matter_only_within_a_run_go_to_the_models_own_code():
    def forward(self, input_ids, attention_mask=None, token_type_ids=None, **kwargs):
        if token_type_ids is not None:
            input_ids = input_ids.where((token_type_ids * token_type_ids.roll(1, 1)) == 0, 3)
        return parent(self).forward(input_ids, attention_mask, **kwargs)

    assert_same(compiled(model := subclassed(forward)), model, token_type_ids=LEFT)


def test_a_forbidden_token_does_not_blind_the_proof():
    model, lowest = language_model(num_hidden_layers=1), torch.finfo(torch.float32).min
    model.lm_head.register_forward_hook(lambda _, args, y: y.masked_fill(torch.arange(VOCABULARY) == 0, lowest))
    actual, expected = (x(IDS, position_ids=PACKED, use_cache=False).logits[..., 1:] for x in (compiled(model), model))
    assert relative_error(actual, expected) < 1e-4


def test_a_cache_that_is_switched_off_in_the_config_keeps_documents_apart():
    q = compiled(model := language_model(num_hidden_layers=1))
    q.config.use_cache = model.config.use_cache = False
    assert_same(q, model, position_ids=PACKED)


@pytest.mark.parametrize("given", [{"cap": None}, {"cap": False}, {"is_causal": False}])
def test_none_and_false_are_arguments_too(given):
    def forward(self, input_ids=None, cap=True, **kwargs):
        return parent(self).forward(input_ids.clamp(max=9) if cap else input_ids, **kwargs)

    with pytest.raises(QCompileError, match=f"{min(given)}' is not supported"):
        compiled(subclassed(forward))(IDS, **given)


def test_results_that_the_config_asks_for_are_given_or_reported():
    q = compiled(model := language_model(num_hidden_layers=1, output_hidden_states=True))
    torch.testing.assert_close(q(IDS).hidden_states, model(IDS).hidden_states, rtol=1e-4, atol=1e-4)
    assert_same(q := compiled(model, extra_passes=[lambda program, recipe: None]), model)
    assert any("the config asks for" in skip.what for skip in q.report.skipped)


def test_arguments_by_position_are_the_models_own():
    q = compiled(model := language_model("bert", is_decoder=True, pad_token_id=1))
    assert relative_error(*(x(IDS, torch.ones_like(IDS), IDS % 2).logits for x in (q, model))) < 1e-4


def test_defaults_of_no_known_kind_run_the_models_own_code(tmp_path):
    def forward(self, input_ids, attention_mask=None, position_ids=None, **kwargs):
        mask = input_ids != 0 if attention_mask is None else attention_mask
        positions = 2 * torch.arange(input_ids.shape[1])[None] if position_ids is None else position_ids
        return parent(self).forward(input_ids, mask, positions, **kwargs)

    q, padded = compiled(model := subclassed(forward)), IDS * LEFT
    assert_same(q, model, attention_mask=LEFT)
    assert (
        relative_error(q(padded, position_ids=PACKED).logits[:, 5:], model(padded, None, PACKED).logits[:, 5:]) < 1e-4
    )
    bare = reloaded(q, tmp_path)
    assert_same(bare, model, attention_mask=LEFT, position_ids=PACKED)
    with pytest.raises(QCompileError, match=r"no position_ids.*model="):
        bare(IDS, LEFT)


@pytest.mark.parametrize("branch", [lambda n: n > 16, lambda n: n > 8, lambda n: n == 15, lambda n: n % 4 == 0])
def test_generate_crosses_a_branch_on_the_length(branch):
    def forward(self, input_ids=None, attention_mask=None, position_ids=None, **kwargs):
        output = parent(self).forward(input_ids, attention_mask, position_ids, **kwargs)
        if branch((input_ids if attention_mask is None else attention_mask).shape[1]):
            output.logits = -output.logits
        return output

    q = compiled(model := subclassed(forward))
    assert q.graph_module is not None
    assert_same_tokens(q, model, IDS[:, :6], attention_mask=LEFT[:, :6], max_new_tokens=14, min_new_tokens=14)
    for length in (1, 8, 15, 16, 17):
        assert_same(q, model, tokens(1, length))


def test_texts_short_of_a_branch_stay_on_the_graph():
    def forward(self, input_ids=None, **kwargs):
        return parent(self).forward(input_ids.flip(1) if input_ids.shape[1] > 40 else input_ids, **kwargs)

    q = compiled(model := subclassed(forward))
    assert_same_tokens(q, model)
    assert not any("own code ran" in skip.why for skip in q.report.skipped)
    assert_same_tokens(q, model, tokens(1, 50))


def test_a_generate_of_the_models_own_is_kept():
    def generate(self, **kwargs):
        return parent(self).generate(**kwargs, repetition_penalty=0.1)

    model = subclassed(transformers.LlamaForCausalLM.forward, generate=generate)
    assert_same_tokens(compiled(model), model)


@pytest.mark.parametrize("smoothing, extra", [(0.3, 0), (0, 1e-4)])
def test_a_loss_of_the_models_own_is_kept(smoothing, extra, tmp_path):
    def forward(self, input_ids=None, labels=None, **kwargs):
        output = parent(self).forward(input_ids, **kwargs)
        if labels is not None:
            output.loss = F.cross_entropy(output.logits[:, :-1].mT, labels[:, 1:], label_smoothing=smoothing)
            output.loss += extra * output.logits.logsumexp(-1).square().mean()
        return output

    q = compiled(model := subclassed(forward))
    assert_same(q, model, labels=IDS)
    with pytest.raises(QCompileError, match="labels"):
        reloaded(q, tmp_path)(IDS, labels=IDS)
    assert_same(reloaded(q, tmp_path, model=model), model, labels=IDS)


def test_a_loss_with_no_shift_stays_on_the_graph():
    sizes = {"d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32}
    model = randomize(transformers.TrOCRForCausalLM(transformers.TrOCRConfig(vocab_size=VOCABULARY, **sizes)))
    assert_same(q := compiled(model), model, labels=IDS)
    assert not any("own code ran" in skip.why for skip in q.report.skipped)


def test_code_that_is_traced_wrongly_runs_as_written():
    def forward(self, input_ids=None, attention_mask=None, **kwargs):
        if not torch.compiler.is_compiling() and attention_mask is not None and not attention_mask.all():
            input_ids = input_ids.roll(1, 1)
        return parent(self).forward(input_ids, attention_mask, **kwargs)

    with pytest.warns(qcompile.QCompileWarning, match="own code.*with padding"):
        q = compiled(model := subclassed(forward))
    assert_same(q, model, attention_mask=LEFT)


def test_with_no_own_code_a_gap_is_refused_and_reported():
    def forward(self, input_ids=None, **kwargs):
        return parent(self).forward(input_ids.flip(1) if input_ids.shape[1] > 16 else input_ids, **kwargs)

    q = compiled(subclassed(forward), extra_passes=[lambda program, recipe: None])
    assert "generate" in [skip.what for skip in q.report.skipped]
    with pytest.raises(QCompileError, match="past 16 tokens"):
        q.generate(IDS, **GREEDY)


def test_a_wide_model_is_proved_on_surrogates_and_left_as_it_was():
    model = language_model("qwen3", hidden_size=256, intermediate_size=320, num_hidden_layers=1, dtype=torch.bfloat16)
    before = {name: (x, x.clone()) for name, x in model.state_dict(keep_vars=True).items()}
    q = compiled(model)
    for name, x in model.state_dict(keep_vars=True).items():
        assert x is before[name][0] and torch.equal(x, before[name][1])
    expected = model.float()(IDS, position_ids=PACKED, use_cache=False).logits
    assert relative_error(q(IDS, position_ids=PACKED, use_cache=False).logits, expected) < 0.02


class Largest(torch.utils._python_dispatch.TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("family, padding", [("llama", 0), ("llama", 700), ("mistral", 0), ("gemma2", 9)])
def test_a_long_call_takes_memory_in_proportion_to_its_length(family, padding):
    length, vocabulary = 3000, 3000
    model = language_model(family, vocab_size=vocabulary, max_position_embeddings=4096, attention="eager")
    q, ids, mask = compiled(model), tokens(1, length), (torch.arange(length) >= padding)[None]
    with Largest() as largest:
        logits = q(ids, attention_mask=mask, logits_to_keep=2).logits
    assert largest.elements < (length * 200 if family == "llama" and not padding else length * length * 0.7)
    assert relative_error(logits, model(ids, attention_mask=mask, logits_to_keep=2).logits) < 1e-4


def test_logits_to_keep_may_name_positions():
    q, keep = compiled(model := language_model()), torch.tensor([7, 0, -1])
    assert relative_error(q(IDS, logits_to_keep=keep).logits, model(IDS, logits_to_keep=keep).logits) < 1e-4


def test_generate_counts_padding_where_the_model_does(tmp_path):
    sizes = {"d_model": 32, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "vocab_size": 99}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None, "begin_suppress_tokens": None}
    model = randomize(transformers.WhisperForCausalLM(transformers.WhisperConfig(**sizes, **ids))).eval()
    qcompile.compile(model, "float", kernels="reference").save(tmp_path)
    loaded = qcompile.load(tmp_path, kernels="reference")
    mask = torch.tensor([[0, 0, 0, 1, 1], [1, 1, 1, 1, 1]])
    call = {"input_ids": torch.randint(2, 99, (2, 5)) * mask, "attention_mask": mask, "max_new_tokens": 3}
    call |= {"output_logits": True, "return_dict_in_generate": True}
    assert not any("generate" in skip.what for skip in loaded.report.skipped)
    assert relative_error(*(torch.stack(x.generate(**call).logits) for x in (loaded, model))) < 1e-5
