"""Code that keeps a state, reads one from outside, or has other effects that a graph would lose."""

import copy
import functools
import threading

import pytest
import torch
import torch.nn.functional as F
import transformers
from models import VOCABULARY, language_model, randomize, relative_error, tokens
from torch import nn

import qcompile
from qcompile import QCompileError, Scheme
from qcompile.frontend.own_code.outside_values import outside_value

pytestmark = pytest.mark.filterwarnings("ignore:The model runs its own code", "error:Running without")
FINE = Scheme(8, 16)
X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0)).abs()
CONTEXT = {"sign": 1.0}


def mlp():
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))


def module(forward, **attributes):
    result = type("Model", (nn.Module,), {"forward": forward})()
    for name, value in ({"mlp": mlp()} | attributes).items():
        setattr(result, name, value)
    return result.eval()


def untraceable(forward, **attributes):
    return module(lambda m, x: forward(m, x) if x.sum() < 1e9 else x, **attributes)


def compiled(model, *inputs, **settings):
    return qcompile.compile(model, FINE, inputs or None, kernels="reference", **settings)


@torch.no_grad()
def agrees(result, model, inputs=(X, -X, 9 * X, X)):
    return all(relative_error(result(x), model(x)) < 0.02 for x in inputs)


@pytest.mark.parametrize("way", ["global", "closure", "partial", "method", "set", "class"])
def test_a_part_does_not_fix_what_it_reads_from_outside(way):
    def forward(m, x):
        m.sign = CONTEXT["sign"] = type(m.inner).sign = 1.0 if x.sum() > 0 else -1.0
        m.signs.clear()
        m.signs.add(m.sign)
        return m.inner(x)

    model = module(forward, sign=1.0, signs={1.0})
    type(model).get = lambda m: m.sign
    get, held = {
        "global": (lambda _: CONTEXT["sign"], None),
        "closure": (lambda _: model.sign, None),
        "partial": (lambda m: m.held(), functools.partial(getattr, model, "sign")),
        "method": (lambda m: m.held(), model.get),
        "set": (lambda m: max(m.held), model.signs),
        "class": (lambda m: m.sign, None),
    }[way]
    model.inner = module(lambda m, x: m.mlp(x) * m.get(m), get=get, held=held)
    type(model.inner).sign = 1.0
    result = compiled(model, X)
    assert list(result._own.parts) == ["inner" if way in ("set", "class") else "inner.mlp"] and agrees(result, model)


@pytest.mark.parametrize("family", ["llama", "mamba2", "zamba2"])
def test_transformers_blocks_reach_nothing_outside(family):
    assert outside_value(language_model(family).base_model.layers[0]) is None


def test_a_part_is_not_used_for_an_instance_with_other_settings(tmp_path):
    def forward(m, x):
        m.inner.is_flipped = bool(x.sum() > 0)
        return m.inner(x)

    model = module(forward, inner=module(lambda m, x: -m.mlp(x) if m.is_flipped else m.mlp(x), is_flipped=False))
    result = compiled(model, X)
    assert not model.inner.is_flipped and list(result._own.parts) == ["inner"]
    assert result.report.output_error.value < 0.05
    result.save(tmp_path)
    assert agrees(result, model) and model.inner.is_flipped
    assert agrees(qcompile.load(tmp_path, model=model, kernels="reference"), model)


def counting(m, x):
    m.step += 1
    return m.mlp(x) * (1 + (m.step > 2))


def streaming(m, x):
    m.last = m.mlp(x if m.last is None else x + m.last)
    return m.last


def appending(m, x):
    m.past.append(m.mlp(x))
    return sum(m.past)


def peaking(m, x):
    m.peak = torch.maximum(m.peak, x.max())
    return m.mlp(x) / m.peak


def peaking_in_data(m, x):
    m.peak.data = torch.maximum(m.peak, x.max())
    return m.mlp(x) / m.peak


def starting(m, x):
    y, m.step = m.mlp(x) * (1 + m.step), 1
    return y


def decaying(m, x):
    m.mlp[2].bias.data.mul_(0.5)
    return m.mlp(x)


def masking(m, x):
    m.mlp[0].weight.data = m.mlp[0].weight.data.tril()
    return m.mlp(x) if x.sum() < 1e9 else x


def with_state(forward):
    model = module(forward, step=0, last=None, past=[])
    model.register_buffer("peak", torch.zeros(()))
    return model


@pytest.mark.parametrize(
    "forward", [counting, streaming, appending, peaking, peaking_in_data, starting, decaying, masking]
)
def test_a_state_is_kept_and_the_callers_is_left_alone(forward):
    model = with_state(forward)
    before = copy.deepcopy(model.state_dict())
    result = compiled(model, X, calibration=[X, 2 * X])
    assert (model.step, model.last, model.past) == (0, None, [])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert agrees(result, model)


def test_what_is_only_noted_or_worked_out_once_is_no_state():
    def forward(m, x):
        if m.table is None:
            m.table = torch.arange(32.0).cos()
        m.last = m.mlp(x)
        return m.last * m.table

    model = module(forward, table=None)
    result = compiled(model, X)
    assert result._own is None and model.table is None and agrees(result, model)


def test_ropes_frequencies_are_no_state():
    factors = {"short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "original_max_position_embeddings": 16}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 2.0, **factors}
    model = language_model(num_hidden_layers=1, head_dim=16, rope_parameters=rope)
    model.__class__ = type("Subclass", (type(model),), {})  # whose code is no longer trusted
    assert compiled(model)._own is None


def test_a_hook_within_a_module_still_runs():
    model = untraceable(lambda m, x: m.mlp(x) + m.seen[:, :32])
    model.mlp[0].register_forward_hook(lambda _, args, y: setattr(model, "seen", y))
    assert agrees(compiled(model, X), model)


@pytest.mark.parametrize("is_inference", [False, True])
def test_writes_to_an_argument_are_kept(is_inference):
    model, example = module(lambda m, x, cache: cache.add_(m.mlp(x)).clone()), torch.zeros(4, 32)
    result = compiled(model, X, example, calibration=[(X, example)])
    with torch.inference_mode(is_inference):
        result(X, cache := torch.zeros(4, 32))
    assert not example.any() and relative_error(cache, model.mlp(X).detach()) < 0.02


def test_overwriting_the_first_argument_leaves_one_graph_and_is_reported():
    model = nn.Sequential(nn.ReLU(inplace=True), mlp())
    result = compiled(model, X)
    assert result.graph_module and "writing to the first argument" in [skip.what for skip in result.report.skipped]
    assert relative_error(result(X - 1), model(X - 1).detach()) < 0.02


def test_sparse_tensors(tmp_path):
    links = torch.eye(4).flip(0).to_sparse()
    assert compiled(module(lambda m, x: m.mlp(x), links=links), X)._own is None
    model = module(lambda m, x: torch.sparse.mm(m.links, m.mlp(x)))
    model.register_buffer("links", links)
    compiled(model, X).save(tmp_path)
    assert agrees(qcompile.load(tmp_path, model=model, kernels="reference"), model)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_torchscript_is_refused():
    for model in (torch.jit.script(mlp()), untraceable(lambda m, x: m.mlp(x), mlp=torch.jit.script(mlp()))):
        with pytest.raises(QCompileError, match="is TorchScript"):
            compiled(model, X)


def test_a_sample_is_the_example_where_none_can_be_made_up():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    model = randomize(transformers.BertForMultipleChoice(transformers.BertConfig(vocab_size=VOCABULARY, **sizes)))
    ids = tokens(3, 7)[None]
    result = compiled(model, calibration=[(ids,)], method="rtn")
    assert relative_error(result(ids).logits, model(ids).logits.detach()) < 0.05
    with pytest.raises(QCompileError, match="inputs that it made up"):
        compiled(model)


def test_a_t5_with_a_lock_a_file_and_a_hook(tmp_path):
    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    config, ids = transformers.T5Config(vocab_size=VOCABULARY, **sizes), tokens(2, 7)
    model = randomize(transformers.T5ForConditionalGeneration(config))
    model.encoder.final_layer_norm.register_forward_hook(lambda _, args, y: -y)
    with open(tmp_path / "log", "w") as log:
        model.lock, model.log = threading.Lock(), log
        result = compiled(model)
    result.save(tmp_path / "out")
    wanted = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
    for twin in (result, qcompile.load(tmp_path / "out", model=model, kernels="reference")):
        assert relative_error(twin.generate(ids, **wanted).logits[0], model.generate(ids, **wanted).logits[0]) < 0.03
    with pytest.raises(QCompileError, match="Pass model="):
        qcompile.load(tmp_path / "out", kernels="reference").generate(ids)


def test_an_attribute_can_be_set():
    model = untraceable(lambda m, x: m.mlp(x) / m.temperature, temperature=1.0)
    result = compiled(model, X)
    result.temperature = model.temperature = 4.0
    assert result.temperature == 4.0 and agrees(result, model) and agrees(copy.deepcopy(result), model)


def test_a_gradient_within_forward_is_refused():
    @torch.enable_grad()
    def forward(m, x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad((m.mlp(x) + x).square().sum(), x)[0]

    with pytest.raises(QCompileError, match="gradient"):
        compiled(untraceable(forward), X)


@pytest.mark.parametrize(
    "product",
    [
        lambda m, x, _: torch.einsum("...i,oi->o...", x, m.matrix),
        lambda m, x, _: torch.einsum("io,ti->to", m.matrix.T, x),
        lambda m, x, _: torch.einsum("ti,eoi->teo", x, m.stack),
        lambda m, x, _: x.expand(3, -1, -1).bmm(m.stack.mT),
        lambda m, x, chosen: torch.bmm(m.stack[chosen[:, 0]], x[..., None]),
        lambda m, x, chosen: x[:, None] @ m.stack.index_select(0, chosen[:, 0]).mT,
        lambda m, x, chosen: m.stack[chosen] @ x[:, None, :, None].expand(-1, 2, -1, -1),
        lambda m, x, chosen: torch.einsum("ti,tkoi->tko", x, m.stack[chosen]),
        lambda m, x, chosen: F.linear(x, m.stack[chosen[:, 0]][1]),
    ],
)
def test_other_spellings_of_a_product_are_quantized(product):
    weights = {"matrix": nn.Parameter(torch.randn(48, 32)), "stack": nn.Parameter(torch.randn(3, 48, 32))}
    model = untraceable(lambda m, x: product(m, x, x[:, :3].topk(2).indices), mlp=None, **weights)
    result = compiled(model, X, calibration=[X, -X])
    assert len(result.report.layers) == 1 and agrees(result, model)


def test_a_half_models_encoder_takes_half():
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}
    layers = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in sizes.items()}
    config = transformers.WhisperConfig(**layers, d_model=32, num_mel_bins=8, max_source_positions=10)
    config.vocab_size, config.pad_token_id = VOCABULARY, 0
    model, x = randomize(transformers.WhisperForConditionalGeneration(config)).half(), torch.randn(2, 8, 20).half()
    assert relative_error(compiled(model).get_encoder()(x)[0], model.get_encoder()(x)[0].detach()) < 0.03


def test_a_sample_may_hold_an_object():
    model, extra = module(lambda m, x, extra: m.mlp(x + extra.shift)), type("Extra", (), {"shift": X})()
    assert relative_error(compiled(model, calibration=[(X, extra)])(X, extra), model(X, extra).detach()) < 0.02


def test_mamba_generates_though_an_example_is_given():
    model, ids = language_model("mamba2", num_hidden_layers=1), tokens(2, 7)
    result = compiled(model, ids, example_kwargs={"use_cache": False})
    assert result.generate(ids, max_new_tokens=2, eos_token_id=None).shape == (2, 9)
