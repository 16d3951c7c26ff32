"""Calls that differ from the first one give the original's answer."""

import copy
import gc

import pytest
import torch
import transformers
from graphs import Function
from models import language_model, randomize, relative_error, tokens
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

import qcompile
from qcompile.backend import backend, report

pytestmark = pytest.mark.filterwarnings("error::qcompile.QCompileWarning")  # as for a graph that runs in float


def compiled(model, scheme="float", calibration=None, **settings):
    options = {"scheme": scheme, "rotate": (), "kernels": "reference"}
    options |= {"calibration": calibration, "method": "gptq"} if calibration else {}
    return torch.compile(model, backend=backend, options=options, **settings)


def same(fast, model, *args, **kwargs):
    """Both draw the same random numbers, and as many."""
    results = []
    for function in (fast, model):
        torch.manual_seed(0)
        results.append((function(*args, **kwargs), torch.rand(1)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


class Subclass(transformers.LlamaForCausalLM):
    def forward(self, input_ids=None, **kwargs):
        logits = super().forward(input_ids=input_ids, **kwargs | {"use_cache": False}).logits
        return CausalLMOutput(logits[:, -1].square().mean(), logits if input_ids.shape[1] < 10 else -logits)


def test_a_subclass_keeps_its_mask_its_documents_its_branch_and_its_loss():
    model, ids = language_model(num_hidden_layers=1), tokens(2, 12)
    model.__class__, fast = Subclass, compiled(model)
    for padding in (0, 3):
        same(fast, model, ids[:, :9], attention_mask=(torch.arange(9) >= torch.tensor([[padding], [0]])).long())
    for positions in (torch.arange(12), torch.arange(12) % 5):
        same(fast, model, ids, position_ids=positions.repeat(2, 1))


def assert_calibrated(model):
    assert {layer.method for layer in report(model).layers if "embed" not in layer.name} == {"gptq"}


def test_a_calibrated_subclass_keeps_them_too():
    model, ids = language_model(num_hidden_layers=1), tokens(2, 12)
    model.__class__ = Subclass
    fast, left = compiled(model, "W8A16", [tokens(8, 12)]), (torch.arange(9) >= torch.tensor([[3], [0]])).long()
    for x, arguments in ((ids[:, :9], {"attention_mask": left}), (ids, {"position_ids": torch.arange(12)[None] % 5})):
        actual, expected = fast(x, **arguments), model(x, **arguments)
        assert 0 < relative_error(actual.logits[:, 3:], expected.logits[:, 3:]) < 0.05
        assert relative_error(actual.loss, expected.loss) < 0.05 < relative_error(model(x).logits, expected.logits)
    assert_calibrated(model)


def test_calibration_counts_positions_as_the_model_does():
    """The error that the report gives for a layer is measured on its calibration inputs."""
    model = language_model("roberta", is_decoder=True, pad_token_id=1, num_hidden_layers=1)
    fast = compiled(model, "W8A16", data := [tokens(8, 12)])
    assert 0 < relative_error(*(x(tokens(), use_cache=False).logits for x in (fast, model))) < 0.05
    direct = qcompile.compile(model, "W8A16", calibration=data, method="gptq", rotate=(), kernels="reference")
    ours, theirs = ([x.error for x in made.layers if "query" in x.name] for made in (report(model), direct.report))
    assert ours and ours == pytest.approx(theirs, rel=1e-3)


def test_a_calibrated_model_keeps_sizes_of_one_attributes_and_random_numbers():
    def function(m, x):
        mean = m.a(x) / m.temperature
        return m.b(mean + torch.randn_like(mean)).squeeze()

    model = randomize(Function(function, a=nn.Linear(32, 32), b=nn.Linear(32, 8)))
    model.temperature = 1.0
    fast = compiled(model, "W8A16", [(torch.randn(80, 32),)])
    for rows, model.temperature in ((3, 1.0), (1, 4.0)):
        x = torch.randn(rows, 32)
        actual, expected = (torch.manual_seed(0) and function(x) for function in (fast, model))
        assert actual.shape == expected.shape and 0 < relative_error(actual, expected) < 0.05
    assert_calibrated(model)


def test_a_forward_that_its_class_compiles_is_calibrated():
    class Decorated(nn.Linear):
        forward = compiled(lambda self, x: nn.functional.linear(x, self.weight), "W8A16", [(torch.randn(80, 32),)])

    model, x = Decorated(32, 8), torch.randn(4, 32)
    assert 0 < relative_error(model(x), x @ model.weight.T) < 0.05
    assert_calibrated(model)


def test_an_adapter_keeps_its_positions():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"])
    model = randomize(peft.get_peft_model(language_model(num_hidden_layers=1), config))
    fast = compiled(model)
    for step in (1, 3):
        same(fast, model, tokens(2, 9), position_ids=torch.arange(9).repeat(2, 1) * step, use_cache=False)


def test_sizes_of_one_other_integers_attributes_and_random_numbers():
    def function(m, x):
        mean = m.a((x + x).float()) / m.temperature
        return (mean + torch.randn_like(mean) - torch.randn_like(mean)).squeeze()

    model = Function(function, a=nn.Linear(8, 4))
    model.temperature, fast = 1.0, compiled(model, dynamic=True)
    for rows, dtype, high in ((3, torch.uint8, 250), (3, torch.bool, 2), (3, torch.int64, 999), (1, torch.int64, 999)):
        same(fast, model, x := torch.randint(high, (rows, 8)).to(dtype))
    fast.temperature = 4.0
    same(fast, model, x)


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize(
    ("layer", "encoder"),
    [
        ({}, {"norm": nn.LayerNorm(16)}),
        ({}, {"enable_nested_tensor": False}),
        ({"norm_first": True, "activation": "gelu"}, {}),
    ],
)
def test_torchs_encoder_gives_its_own_padded_rows(layer, encoder):
    model = randomize(
        nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, **layer), 1, **encoder)
    )
    fast, x = compiled(model.forward), torch.randn(2, 6, 16)
    padding = torch.arange(6) >= torch.tensor([[4], [6]])
    for mask in (padding, padding.flip(1), padding & False):
        same(fast, model, x, src_key_padding_mask=mask)
    same(fast, model, x, mask=torch.ones(6, 6).triu(1).bool(), src_key_padding_mask=padding)


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
def test_a_subclass_of_torchs_encoder_gives_them_too():
    class Encoder(nn.TransformerEncoder):
        def forward(self, x, padding):
            return super().forward(x, src_key_padding_mask=padding) + 1

    model = randomize(Encoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1))
    gc.freeze()  # as a server does once its model is loaded
    same(compiled(model), model, torch.randn(2, 6, 16), torch.arange(6) >= torch.tensor([[4], [6]]))


def test_the_linears_in_torchs_fused_layers_are_quantized():
    def function(m, x, padding):
        y, weights = m.attention(x, x, x, key_padding_mask=padding)
        return m.encoder.layers[0](y, src_key_padding_mask=padding), weights

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 1)
    model = randomize(Function(function, attention=nn.MultiheadAttention(32, 2, batch_first=True), encoder=encoder))
    inputs = torch.randn(2, 6, 32), torch.arange(6) >= torch.tensor([[4], [6]])
    for actual, expected in zip(compiled(model, "W8A16")(*inputs), model(*inputs), strict=True):
        assert 0 < relative_error(actual, expected) < 0.05
    assert len(report(model).layers) == 6


def test_batch_norm_keeps_its_statistics_and_autocast_its_dtype():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 8))
    fast, other = compiled(model), copy.deepcopy(model)
    for x in torch.randn(2, 5, 8):
        same(fast, other, x)
    torch.testing.assert_close(model.state_dict(), other.state_dict())
    with torch.autocast("cpu"):
        assert fast(x).dtype == other(x).dtype == torch.bfloat16
