"""A compiled module gives the original's answer on calls unlike its example, or says why it cannot."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from graphs import Function
from models import FAMILIES, VOCABULARY, randomize, relative_error, tokens
from torch import nn

import qcompile
from qcompile import QCompileError


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def compiled(model, *example, scheme="float", **keywords):
    return qcompile.compile(model, scheme, example or None, example_kwargs=keywords or None, kernels="reference")


def reloaded(q, folder, **settings):
    q.save(folder / "artifact")
    return qcompile.load(folder / "artifact", kernels="reference", **settings)


def assert_same(q, model, *args, **kwargs):
    torch.testing.assert_close(q(*args, **kwargs), model(*args, **kwargs), rtol=1e-4, atol=1e-4)


def layers(function):
    return Function(function, a=nn.Linear(8, 8), b=nn.Linear(8, 1))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.a(x).squeeze(),
        lambda m, x: m.b(m.a(x)).squeeze().sigmoid(),
        lambda m, x: m.a(x).squeeze(0),
        lambda m, x: m.b(m.a(x).squeeze(0)),
    ],
)
def test_a_squeeze_drops_a_batch_of_one_with_no_need_of_the_code(function, batch, tmp_path):
    model = layers(function)
    q = reloaded(compiled(model, torch.randn(batch, 8)), tmp_path)
    for size in (1, 2, 5):
        assert_same(q, model, torch.randn(size, 8))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "function",
    [
        lambda m, x: m.a(x).squeeze(0).transpose(0, -1),
        lambda m, x: m.a(x) * (2 if len(x) == 1 else 3),
        lambda m, x: m.a(x) * (2 if len(x) == 1 and x.shape[1] > 32 else 3),
        lambda m, x: m.a(x) * (2 if x.shape[1] in range(20, 6, -1) else 3) * (2 if x.shape[1] == 6 else 3),
        lambda m, x: m.a(x) * (2 if x.shape[1] == 6 else 3),
        lambda m, x: m.a(x) * (2 if x.shape[0] == x.shape[1] else 3),
        lambda m, x: m.a(x) * (2 if x.shape[1] > 700 else 3),
        lambda m, x: m.a(x) * (2 if x.shape[1] == 5000 else 3),
        lambda m, x: torch.stack([m.a(row) * index for index, row in enumerate(x)]),
    ],
)
def test_a_branch_on_sizes_is_followed(function, batch):
    q = compiled(model := layers(function), torch.randn(batch, 4, 8))
    assert q.graph_module is not None
    for shape in ((1, 4), (3, 4), (1, 1), (2, 6), (5, 5), (1, 40), (2, 701), (2, 5000)):
        assert_same(q, model, torch.randn(*shape, 8))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.int16])
def test_integers_are_never_narrowed(dtype):
    model = layers(lambda m, x: m.a(x.float()))
    q = compiled(model, torch.ones(2, 8, dtype=dtype))
    assert_same(q, model, torch.ones(3, 8, dtype=torch.int64))
    for value in (70_000, -70_000):
        with pytest.raises(QCompileError, match="could change the result"):
            q(torch.full((3, 8), value))


@pytest.mark.parametrize(
    "function, dtype, other",
    [
        (lambda m, x: m.a((x * 2).float()), torch.uint8, torch.full((2, 8), 200)),
        (lambda m, x: m.a((~x).float()), torch.bool, torch.ones(2, 8, dtype=torch.int64)),
        (lambda m, x: m.a((x + x).float()), torch.int64, torch.ones(2, 8, dtype=torch.bool)),
    ],
)
def test_code_that_depends_on_the_integer_type_gets_the_callers(function, dtype, other):
    assert_same(compiled(model := layers(function), torch.ones(2, 8, dtype=dtype)), model, other)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.temperature = nn.Linear(8, 8), 1.0

    def forward(self, x, mask=None, shift=None):
        y = self.layer(x) / self.temperature
        y = y if mask is None else y * mask[..., None]
        return y - y.mean() if shift is None else y + shift


def test_an_optional_argument_may_be_left_out(tmp_path):
    model, x, mask = Scaled(), torch.randn(2, 5, 8), torch.ones(2, 5, dtype=torch.bool)
    assert_same(reloaded(compiled(model, x, mask), tmp_path), model, torch.randn(3, 4, 8))
    q = compiled(model, x, mask, torch.randn(8))
    assert_same(q, model, x, mask)
    with pytest.raises(QCompileError, match=r"'shift' is missing.*model="):
        reloaded(q, tmp_path)(x, mask)


class Optional(Scaled):
    def forward(self, x, mask=None, weight=None, cap=2.0):
        y = self.layer(x) if cap is None else self.layer(x * 9).clamp(-cap, cap)
        if mask is None and weight is None:
            return -y
        return y * (1 if mask is None else mask[..., None]) * (1 if weight is None else weight[..., None])


def test_optional_arguments_may_be_left_out_together():
    model, x, mask = Optional(), torch.randn(2, 5, 8), torch.ones(2, 5)
    q = compiled(model, x, mask, mask * 2)
    for given in ({}, {"mask": mask}, {"weight": mask * 3}):
        assert_same(q, model, x, **given)


@pytest.mark.parametrize("example, call", [({}, {"cap": None}), ({"cap": None}, {})])
def test_none_is_not_taken_for_another_default(example, call, tmp_path):
    model, x = Optional(), torch.randn(2, 5, 8)
    assert_same(q := reloaded(compiled(model, x, **example), tmp_path), model, x, **example)
    with pytest.raises(QCompileError, match="'cap'"):
        q(x, **call)


@pytest.mark.parametrize(
    "change", [lambda m: setattr(m.layer, "bias", None), lambda m: m.layer.register_forward_hook(lambda *x: -x[2])]
)
def test_a_change_within_the_own_code_takes_effect(change):
    model, x, shift = Scaled(), torch.randn(2, 5, 8), torch.randn(8)
    q = compiled(model, x, shift=shift)
    assert q.layer.in_features == 8
    q.note = "mine"
    for given in ({}, {"shift": shift}):
        assert_same(q, model, x, **given)
    assert "the graph" not in [skip.what for skip in q.report.skipped]
    change(q), change(model)
    assert_same(q, model, x, shift=shift)


def test_setting_an_attribute_takes_effect_or_is_refused(tmp_path):
    model, x = Scaled(), torch.randn(2, 5, 8)
    for q in (fresh := compiled(model, x), reloaded(fresh, tmp_path)):
        for name, value in (("temperature", 4.0), ("layer", nn.Linear(8, 8))):
            with pytest.raises(QCompileError, match=f"Setting {name} would have no effect"):
                setattr(q, name, value)
        q.note = "mine"
        assert q.note == "mine"
    q = compiled(model, x, shift=(shift := torch.randn(8)))  # which keeps its own code
    with pytest.raises(QCompileError, match="no effect"):
        reloaded(q, tmp_path).temperature = 4.0
    q.temperature = model.temperature = 4.0
    assert_same(q, model, x, shift=shift)


class Pooled(nn.Module):
    """The padded rows count in its mean. With `branches` it is not one graph."""

    def __init__(self, encoder, branches):
        super().__init__()
        self.encoder, self.branches = encoder, branches

    def forward(self, x, src_key_padding_mask):
        y = self.encoder(x, src_key_padding_mask=src_key_padding_mask).mean(1)
        return -y if self.branches and y.sum() > 1e9 else y


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["plain", "padded example", "norm", "pooled", "own code", "not nested"])
def test_a_transformer_encoder_treats_padding_as_the_original_does(kind):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(
        layer, 1 + (kind == "plain"), nn.LayerNorm(16) if kind == "norm" else None, kind != "not nested"
    )
    model = randomize(Pooled(model, kind == "own code") if kind in ("pooled", "own code") else model)
    x, right = torch.randn(3, 6, 16), torch.arange(6) >= torch.tensor([[6], [2], [4]])
    q = compiled(model, x, src_key_padding_mask=right & (kind == "padded example"))
    assert (q.graph_module is None) == (kind == "own code")
    for mask in (right, right.flip(1), right & False):
        assert_same(q, model, x, src_key_padding_mask=mask)
    assert_same(q, model, x[1:2, :4], src_key_padding_mask=right[1:2, :4])


@pytest.mark.parametrize(
    "draw",
    [
        torch.randn_like,
        lambda x: torch.randn(8) + torch.rand(x.shape),
        lambda x: torch.distributions.Normal(x, 1.0, validate_args=False).rsample(),
        lambda x: torch.bernoulli(x.sigmoid()),
        lambda x: nn.functional.dropout(x, 0.5, training=True),
    ],
)
def test_a_model_that_draws_random_numbers_draws_them_anew(draw, tmp_path):
    model, x = layers(lambda m, x: m.b((mean := m.a(x)) + draw(mean))), torch.randn(5, 8)
    q = reloaded(compiled(model, x[:3]), tmp_path)
    assert not torch.equal(q(x), q(x))
    results = []
    for run in (q, model):
        torch.manual_seed(7)
        results.append(run(x))
    torch.testing.assert_close(*results)


def test_a_check_of_a_tensors_values_is_saved(tmp_path):
    model = layers(lambda m, x: m.a(x) * x.isfinite()._is_all_true())
    assert_same(reloaded(compiled(model, torch.randn(2, 8)), tmp_path), model, torch.randn(3, 8))


def test_a_model_that_draws_random_numbers_calibrates():
    model = layers(lambda m, x: m.b((mean := m.a(x)) + 1e-3 * torch.randn_like(mean)))
    q = qcompile.compile(model, "W8A16", calibration=list(torch.randn(8, 1, 30, 8).unbind()), kernels="reference")
    assert relative_error(q(x := torch.randn(1, 30, 8)), model(x)) < 0.03


@pytest.mark.parametrize(("family", "padding_id"), [("roberta", 1), ("esm", 0), ("qwen2", 1), ("mistral", 1)])
def test_a_classifier_takes_positions_or_works_out_its_own(family, padding_id, tmp_path):
    """The last has no cache, and so keeps packed documents apart in every call."""
    settings = {"pad_token_id": padding_id, "use_cache": family != "mistral", "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(family, **FAMILIES["qwen2"] | settings)
    model = randomize(transformers.AutoModelForSequenceClassification.from_config(config))
    q, mask = reloaded(compiled(model), tmp_path), (torch.arange(9) >= torch.tensor([[4], [0]])).long()
    ids, positions = (
        tokens(2, 9).where(mask.bool(), padding_id).clamp(max=VOCABULARY - 1),
        torch.arange(9)[None] % 4 * 5,
    )
    packed = {"position_ids": positions}
    for arguments in ({}, {"attention_mask": mask}, packed, packed | {"use_cache": False}):
        assert relative_error(q(ids, **arguments).logits, model(ids, **arguments).logits) < 1e-4


@pytest.mark.parametrize("family", ["gpt2", "deberta-v2"])
def test_a_classifier_takes_the_token_types_that_its_tokenizer_gives(family, tmp_path):
    config = transformers.AutoConfig.for_model(family, **FAMILIES["qwen2"] | {"num_hidden_layers": 1})
    model = randomize(transformers.AutoModelForSequenceClassification.from_config(config))
    q, ids = reloaded(compiled(model), tmp_path), tokens(2, 9)
    assert relative_error(*(x(ids, token_type_ids=ids % 2).logits for x in (q, model))) < 1e-4


def test_padding_is_tried_though_the_model_has_one_token_type():
    """Its positions start at 2, which is RoBERTa's way too until there is padding."""
    sizes = {"num_hidden_layers": 1, "type_vocab_size": 1, "pad_token_id": 1}
    model = randomize(transformers.MraForSequenceClassification(transformers.MraConfig(**FAMILIES["qwen2"] | sizes)))
    mask = (torch.arange(9) >= torch.tensor([[4], [0]])).long()
    ids = tokens(2, 9).where(mask.bool(), 1)
    assert relative_error(*(x(ids, attention_mask=mask).logits for x in (compiled(model), model))) < 1e-4


def test_a_picture_that_is_padded_to_windows_keeps_its_size_in_the_graph():
    def windows(m, x):
        x = F.pad(x, (0, 0, 0, (3 - x.shape[2] % 3) % 3, 0, (3 - x.shape[1] % 3) % 3))
        x = F.pad(x, (0, 0, 0, (2 - x.shape[2] % 2) % 2, 0, (2 - x.shape[1] % 2) % 2))
        return m.a(x.flatten(0, 2))

    q = compiled(model := layers(windows), torch.randn(2, 7, 7, 8))
    assert any("another size than 7" in skip.what for skip in q.report.skipped)
    for shape in ((3, 7, 7), (1, 4, 9)):
        assert_same(q, model, torch.randn(*shape, 8))
