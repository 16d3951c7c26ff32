import pytest
import torch
import torch.nn.functional as F
from graphs import Function, canonical, error_against, family
from torch import nn

from qcompile.ir.nodes import layer_name
from qcompile.ir.ops import qc
from qcompile.passes.analysis import Change, spaces
from qcompile.passes.basis import change_reader, change_writer


def names(ports):
    return sorted(layer_name(port.node).rpartition(".")[2] for port in ports)


def free(program, change):
    return [space for space in spaces(program, change) if not space.pinned_by]


def test_a_llama_has_one_stream_and_a_space_of_values_in_each_layer():
    stream, *values = free(family("llama")[1], Change.ROTATION)
    assert (stream.blocks, stream.width) == (1, 48)
    assert names(stream.writers) == ["down_proj", "down_proj", "embed_tokens", "o_proj", "o_proj"]
    assert len(stream.readers) == 11
    assert [(names(space.writers), names(space.readers)) for space in values] == [(["v_proj"], ["o_proj"])] * 2
    assert values[0].readers[0].index.tolist() == torch.arange(64).view(2, 2, 16).tolist()


def test_values_are_found_inside_a_projection_that_interleaves_them_by_head():
    values = [s for s in free(family("gpt_neox")[1], Change.ROTATION) if s.passes(qc.attention.default)]
    assert values[0].writers[0].index[:, 0].tolist() == torch.arange(192).view(4, 3, 16)[:, 2].tolist()


def test_a_gate_passes_a_permutation_on_both_sides_and_a_scale_on_one():
    program = family("llama")[1]

    def writers(change):
        return [names(s.writers) for s in free(program, change) if names(s.readers) == ["down_proj"]]

    assert writers(Change.PERMUTATION) == [["gate_proj", "up_proj"]] * 2
    assert writers(Change.SCALE) == [["up_proj"]] * 2
    assert writers(Change.ROTATION) == []


def heads(x):
    return x.unflatten(-1, (3, 4))


# What lies between two linears, and the widths of the free spaces under a rotation, a scale and a permutation.
BETWEEN = {
    "a factor": (lambda m, x: -x * 3 / 2, [12], [12], [12]),
    "a constant term": (lambda m, x: x + m.v, [12], [12], [12]),
    "a number added": (lambda m, x: x + 1, [], [], [12]),
    "a gain": (lambda m, x: x * m.v, [], [12], [12]),
    "relu": (lambda m, x: x.relu(), [], [12], [12]),
    "silu": (lambda m, x: F.silu(x), [], [], [12]),
    "a square": (lambda m, x: x * x, [], [], [12]),
    "an unknown op": (lambda m, x: x.cumsum(-1), [], [], []),
    "a mean over positions": (lambda m, x: x - x.mean(1, keepdim=True), [12], [12], [12]),
    "a mean over channels": (lambda m, x: x - x.mean(-1, keepdim=True), [], [], []),
    "halves treated differently": (lambda m, x: torch.cat([x[..., :4] * 2, x[..., 4:]], -1), [4, 8], [4, 8], [4, 8]),
    "one part pinned": (lambda m, x: torch.cat([x[..., :4].cumsum(-1), x[..., 4:]], -1), [8], [8], [8]),
    "a gate for each head": (lambda m, x: (heads(x) * m.h).flatten(-2), [4], [12], [4]),
    "a norm of each head": (lambda m, x: F.rms_norm(heads(x), (4,), eps=1e-6).flatten(-2), [4], [4], [4]),
    "heads summed": (lambda m, x: (heads(x) + heads(x).sum(-2, keepdim=True)).flatten(-2), [4], [4], [4]),
    "a transposition": (lambda m, x: heads(x).mT.flatten(-2), [12], [12], [12]),
    "heads folded into the batch": (
        lambda m, x: (heads(x).transpose(1, 2).flatten(0, 1) * 2).unflatten(0, (-1, 3)).transpose(1, 2).flatten(-2),
        *[[4]] * 3,
    ),
}


def random_change(change, space):
    """The writers' transform and the readers', with another matrix for each block."""
    shape = (space.blocks, space.width, space.width)
    if change is Change.ROTATION:
        matrix = torch.linalg.qr(torch.randn(shape)).Q
    elif change is Change.SCALE:
        matrix = torch.diag_embed(torch.rand(shape[:2]) + 0.5)
    else:
        matrix = F.one_hot(torch.rand(shape[:2]).argsort(), space.width).float()
    return (lambda x: x @ matrix), (lambda x: x @ matrix.inverse().mT)


@pytest.mark.parametrize("name", BETWEEN)
def test_any_change_of_a_free_space_keeps_the_function(name):
    function, *widths = BETWEEN[name]
    parts = {"a": nn.Linear(5, 12), "b": nn.Linear(12, 7), "v": (12,), "h": (3, 1)}
    model = Function(lambda m, x: m.b(function(m, m.a(x))), **parts)
    captured = canonical(model, torch.randn(2, 6, 5))
    for change, expected in zip(Change, widths, strict=True):
        program = captured.copy()
        found = free(program, change)
        assert sorted(space.width for space in found) == expected, change
        for space in found:
            write, read = random_change(change, space)
            for port in space.writers:
                change_writer(port, write)
            for port in space.readers:
                change_reader(port, read)
        assert error_against(model, program, torch.randn(3, 4, 5)) < 1e-5, change


def test_an_output_and_a_shared_weight_pin_their_spaces():
    parts = {"a": nn.Linear(4, 4), "b": nn.Linear(4, 4)}
    for function in (lambda m, x: (y := m.a(x), m.b(y)), lambda m, x: m.b(m.a(m.a(x)))):
        program = canonical(Function(function, **parts), torch.randn(2, 4))
        assert not any(free(program, change) for change in Change)
