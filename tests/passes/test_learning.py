import pytest
import torch
from graphs import Function, canonical, family, inputs_for
from models import language_model, relative_error, tokens

import qcompile
from qcompile import QCompileError, QCompileWarning, Scheme
from qcompile.algorithms.cayley import Cayley, DenseRotation
from qcompile.algorithms.hadamard import RandomRotation
from qcompile.calibration.batch import Batch
from qcompile.calibration.distillation import Distillation
from qcompile.calibration.split import training_split
from qcompile.ir.interpreter import product
from qcompile.ir.nodes import weight_of
from qcompile.ir.ops import qc
from qcompile.ir.program import constant_of
from qcompile.metrics import accuracy
from qcompile.passes import learn_scales as scales
from qcompile.pipeline import auto
from qcompile.pipeline import learned_rotations as rotations

CALIBRATION, FRESH = tokens(48, 32, seed=1), tokens(24, 32, seed=2)


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(rotations, "_STEPS", 24)
    monkeypatch.setattr(scales, "_STEPS", 24)


def compiled(model, scheme, **settings):
    defaults = {"calibration": CALIBRATION, "method": "rtn", "rotate": ("R1", "R2"), "kernels": "reference"}
    return qcompile.compile(model, scheme, **defaults | settings)


def divergence(model, quantized):
    return accuracy(model, quantized, list(FRESH)).kl


def with_a_mean(family):
    """Inputs that share a direction, which a rotation can learn to spread evenly."""
    model = language_model(family, num_hidden_layers=1, tie_word_embeddings=False)
    table = model.get_input_embeddings().weight.data
    table += torch.randn(table.shape[1])
    return model


def with_a_common_row(family):
    """The same for weights. Where only they are rounded, a mean would make the error one lucky or unlucky draw."""
    model = language_model(family, num_hidden_layers=1, tie_word_embeddings=False)
    row = torch.randn(model.config.hidden_size)
    for name, weight in model.state_dict().items():
        if "norm" in name:
            weight.fill_(1)
        elif name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "up_proj", "gate_proj"):
            weight += 3 * weight.std() * torch.randn(len(weight), 1) * row
    return model


@pytest.mark.parametrize("keep_ones", [False, True])
def test_cayley_steps_descend_and_stay_orthogonal(keep_ones):
    start, goal = (RandomRotation.of(12, torch.Generator().manual_seed(seed), keep_ones) for seed in (0, 1))
    rotation, x = DenseRotation.of(start, 12, keep_ones), torch.randn(3, 12)
    step = Cayley([rotation])
    for index in range(1000):
        rotation.matrix.requires_grad_()
        step(list(torch.autograd.grad((rotation(x) - goal(x)).square().sum(), rotation.matrix)), 0.05 * 0.995**index)
    assert relative_error(rotation(x).detach(), goal(x)) < 0.01
    assert (rotation.matrix @ rotation.matrix.T - torch.eye(12)).abs().max() < 1e-9
    assert torch.allclose(rotation(torch.ones(12)), torch.ones(12), atol=1e-6) == keep_ones


def test_the_fast_product_has_the_gradients_of_linear():
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 5, 7), (3, 7), (3,))]
    ours, theirs = (
        torch.autograd.grad(f(*inputs).square().sum(), inputs) for f in (product, torch.nn.functional.linear)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [
        ("llama", Scheme(8, 16, activation_bits=4, kv_bits=8)),
        ("gpt2", Scheme(8, 16, activation_bits=4)),
        ("llama", Scheme(4, 16, symmetric=True)),
    ],
)
def test_learned_rotations_beat_their_start(family, scheme):
    """The float model with the learned matrices is checked against the original inside `compile`."""
    model = with_a_mean(family) if scheme.activation_bits < 16 else with_a_common_row(family)
    learned = compiled(model, scheme, learn="rotations")
    (choice,) = learned.report.learned
    assert choice.taken and choice.step == "rotations R1 and R2" and choice.error_with < choice.error_without
    assert divergence(model, learned) < 0.9 * divergence(model, compiled(model, scheme))
    assert all(parameter.grad is None for parameter in model.parameters())


def test_learned_scales_lower_the_error_and_change_no_code(tmp_path):
    model, scheme = language_model("llama", dtype=torch.bfloat16), Scheme(3, 20)
    settings = {"rotate": ("online",), "method": "gptq", "act_order": "group"}
    plain, learned = (compiled(model, scheme, learn=learn, **settings) for learn in ((), ("scales",)))
    assert learned.report.learned[0].taken and learned.report.bytes == plain.report.bytes
    assert divergence(model, learned) < 0.98 * divergence(model, plain)
    weights = (
        [constant_of(weight_of(x)).load() for x in q._bound.program.find(qc.linear.default)] for q in (plain, learned)
    )
    for index, (before, after) in enumerate(zip(*weights, strict=True)):
        kept = {name for name, x in before.tensors.items() if torch.equal(x, after.tensors[name])}
        assert "codes" in kept and ("scales" in kept) == (index == 14)
    learned.save(tmp_path)
    assert qcompile.load(tmp_path, kernels="reference").report == learned.report


def test_learning_is_seeded_and_works_without_gradient_mode():
    def logits(seed):
        model = language_model("llama", num_hidden_layers=1)
        return compiled(model, Scheme(3, 16), learn=("rotations", "scales"), seed=seed)(FRESH).logits

    with torch.inference_mode():
        first = logits(0)
    assert torch.equal(first, logits(0)) and not torch.equal(first, logits(1))


def test_steps_that_only_do_harm_leave_the_model_as_it_was(monkeypatch):
    monkeypatch.setattr(scales, "_RATE", -0.05)
    monkeypatch.setattr(rotations, "_ANGLE", -0.3)
    model, scheme = with_a_mean("llama"), Scheme(8, 16, activation_bits=4)
    learned = compiled(model, scheme, learn=("rotations", "scales"))
    assert [choice.taken for choice in learned.report.learned] == [False, False]
    assert torch.equal(learned(FRESH).logits, compiled(model, scheme)(FRESH).logits)


@pytest.mark.parametrize("what", ["rotations", "scales"])
def test_a_loss_that_is_not_finite_ends_with_the_best_state(what, monkeypatch):
    def spoiled(gradients):
        def slopes(*args):
            for step, found in enumerate(gradients(*args)):
                yield [gradient * (1 if step < 13 else torch.nan) for gradient in found]

        return slopes

    monkeypatch.setattr(Distillation, "gradients", spoiled(Distillation.gradients))
    monkeypatch.setattr(rotations, "_gradients", spoiled(rotations._gradients))
    model = with_a_mean("llama")
    with pytest.warns(QCompileWarning, match="not finite at step 14"):
        learned = compiled(model, Scheme(8 if what == "rotations" else 3, 16, activation_bits=4), learn=what)
    assert learned.report.learned[0].taken and learned(FRESH).logits.isfinite().all()
    assert f"the rest of learning the {what}" in [skip.what for skip in learned.report.skipped]


def test_a_plain_module_learns_by_squared_error():
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 8)),
        torch.randn(900, 32),
    )
    plain, learned = (
        compiled(model, Scheme(2, 16), calibration=[x], rotate=(), learn=learn) for learn in ((), "scales")
    )
    x = torch.randn(300, 32)
    assert relative_error(learned(x), model(x).detach()) < relative_error(plain(x), model(x).detach())


@pytest.mark.parametrize("lengths", [range(9, 94), (2000, 2000), (3000,)])
def test_a_step_takes_about_512_tokens_of_any_text(lengths):
    program = family("llama")[1]
    taught, held = training_split([Batch(inputs_for(program, tokens(1, n))) for n in lengths], program.signature)
    sizes = [sum(batch.inputs[0].numel() for batch in minibatch) for minibatch in (*taught, held)]
    assert sum(sizes) == sum(lengths) and all(400 < size <= 512 for size in sizes[:-2])
    assert all(batch.inputs[2][0, 0] == 0 for batch in held)


def test_a_large_batch_is_shared_out():
    signature = canonical(torch.nn.Linear(4, 4), torch.ones(2, 4)).signature
    taught, held = training_split([Batch([torch.ones(512 * 40, 4)])], signature)
    assert [len(batch.inputs[0]) for (batch,) in taught] == [512] * 36 and len(held) == 4


@pytest.mark.parametrize(
    ("ending", "message"), [(lambda y: y + y // 1, "floor_divide"), (lambda y: y.argmax(-1), "a float output")]
)
def test_a_model_without_gradients_is_refused_at_the_start(ending, message, monkeypatch):
    monkeypatch.delattr(auto, "decide")
    model = Function(lambda m, x: ending(m.a(x)), a=torch.nn.Linear(16, 16))
    with pytest.raises(QCompileError, match=message):
        compiled(model, "W4A16", calibration=[torch.randn(9, 16)], rotate=(), learn="scales")


def test_auto_learns_what_the_graph_admits():
    learned = compiled(language_model("gemma2"), Scheme(3, 16), rotate="auto", learn="rotations")
    assert learned.report.learned[0].step == "rotations R2" and learned.report.rotations["R2"] == 2


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"calibration": None}, "learn needs calibration data"),
        ("llama", {"calibration": tokens(1, 32)}, "has only one"),
        ("llama", {"rotate": "R4"}, "rotate has neither"),
        ("llama", {"scheme": "float"}, "nothing to learn"),
        ("llama", {"learn": "rotation"}, "the choices are 'rotations', 'scales'"),
        ("gemma2", {}, "R1 cannot be learned.*pinned by"),
        (None, {"rotate": "auto", "calibration": [torch.ones(9, 16)]}, "R1 cannot be learned"),
    ],
)
def test_what_cannot_be_learned_is_refused_at_the_start(family, settings, message, monkeypatch):
    monkeypatch.delattr(auto, "decide")
    model = language_model(family) if family else torch.nn.Linear(16, 16)
    with pytest.raises(QCompileError, match=message):
        compiled(model, **{"scheme": "W4A8", "learn": "rotations"} | settings)
