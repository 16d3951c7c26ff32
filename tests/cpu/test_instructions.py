"""The row instructions of the native step against torch, and the test for ops that may run on one token alone."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from graphs import canonical
from sessions import batch_on
from torch import nn

from qcompile.errors import KernelBuildError
from qcompile.ir.nodes import reachable
from qcompile.runtime.bind import Kernels, Machine, bind
from qcompile.runtime.cpu.session import NativeSession
from qcompile.runtime.positionwise import is_positionwise
from qcompile.runtime.step import derive_step

ROWS, WIDTH = 48, 36
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 88.5, -95.0, 1e-40, 1e30, math.inf, -math.inf, math.nan]


class Token:
    """A token's values. `x` and `y` are ordinary, `odd` and `other` have special values, and `ties` has repeats."""

    def __init__(self, model, ids, mask, positions):
        self.model, self.ids, self.mask, self.positions = model, ids, mask, positions
        self.x, self.y, self.odd, self.other, self.ties = model.table(ids).chunk(5, -1)
        self.grid = self.x.unflatten(-1, (4, 9))
        self.best = self.y.topk(3).indices
        self.constant = model.constant


class Ops(nn.Module):
    """Each token's row has the results of all the `functions`, end to end."""

    def __init__(self, functions, joins=True):
        super().__init__()
        generator = torch.Generator().manual_seed(0)
        x, y, odd, other, ties = torch.randn(5, ROWS, WIDTH, generator=generator)
        for values in (odd, other):
            values *= 10 ** torch.empty_like(values).uniform_(-4, 2, generator=generator)
            special = torch.tensor(SPECIAL)[torch.randint(len(SPECIAL), values.shape, generator=generator)]
            is_special = torch.rand(values.shape, generator=generator) < torch.linspace(-0.1, 0.5, ROWS)[:, None]
            values.copy_(special.where(is_special, values))
        self.table = nn.Embedding.from_pretrained(torch.cat([x, y, odd, other, ties.round()], 1))
        self.second = nn.Embedding.from_pretrained(torch.randn(ROWS, 8, generator=generator))
        self.linear = nn.Linear(9, 5)
        self.register_buffer("constant", torch.randn(40, WIDTH, generator=generator))
        self.functions, self.joins = functions, joins

    def forward(self, ids, mask, positions):
        for x in (mask, positions):
            torch._check(x.shape[0] == ids.shape[0])
            torch._check(x.shape[1] == ids.shape[1])
        token = Token(self, ids, mask, positions)
        results = [function(token) for function in self.functions]
        if not self.joins:
            return results
        rows = [y.float().reshape(*ids.shape, -1) for y in results]
        self.widths = [y.shape[-1] for y in rows]
        return torch.cat(rows, -1)


def assigned(t):
    y = t.x.clone()
    y[..., 3:30:3] = t.y[..., :9]
    y.unflatten(-1, (4, 9))[..., 1, :] = t.ties[..., :9]
    return y


def complex_rope(t):
    angles = t.positions[..., None] * t.constant[0, :18]
    turned = torch.view_as_complex(t.x.unflatten(-1, (18, 2)).contiguous()) * torch.polar(angles * 0 + 1, angles)
    return torch.view_as_real(turned)


UNARY = """
    exp expm1 log log1p sqrt rsqrt erf sin cos abs floor ceil trunc round sign neg reciprocal square tanh sigmoid
    isnan isinf isfinite logical_not nan_to_num
"""
BINARY = "add sub mul div maximum minimum lt le gt ge eq ne logical_and logical_or logical_xor multiply"
ACTIVATIONS = "softplus logsigmoid leaky_relu elu relu6 hardtanh hardsigmoid"
REDUCTIONS = "sum mean amax amin argmax argmin logsumexp softmax log_softmax any all"
OPS = {
    **{name: lambda t, name=name: getattr(torch, name)(t.odd) for name in UNARY.split()},
    **{name: lambda t, name=name: getattr(torch, name)(t.odd, t.other) for name in BINARY.split()},
    **{name: lambda t, name=name: getattr(F, name)(t.odd) for name in ACTIVATIONS.split()},
    **{name: lambda t, name=name: getattr(torch, name)(t.odd, -1) for name in REDUCTIONS.split()},
    **{f"{name} of rows": lambda t, name=name: getattr(torch, name)(t.grid, 2) for name in REDUCTIONS.split()[:8]},
    "powers": lambda t: torch.stack([t.odd**3, t.odd**-1, t.odd.abs() ** 0.5, t.x.abs() ** t.y, 2**t.x], -1),
    "mish, hardswish, glu": lambda t: torch.cat([F.mish(t.x), F.hardswish(3 * t.x), F.glu(t.x)], -1),
    "softplus with settings": lambda t: F.softplus(t.x, 3, 2),
    "scaled sums": lambda t: torch.rsub(t.x, t.y, alpha=3) + torch.addcmul(t.x, t.y, t.ties, value=2).lerp(t.y, 0.3),
    "clamp": lambda t: t.odd.clamp(t.x, t.y) + t.other.clamp(max=1) + t.x.clamp_min(0),
    "where": lambda t: torch.where((t.x > 0) & ~(t.y < 0) | (t.ties == 1), t.odd, 2.0).masked_fill(t.y > 1, -math.inf),
    "broadcasts": lambda t: t.grid * t.y[..., :4, None] + t.y[..., None, ::4] - t.constant[1, :9],
    "spreads": lambda t: torch.stack([t.x.var(-1), t.x.std(-1, correction=0), t.x.norm(dim=-1), t.x.prod(-1)], -1),
    "norms": lambda t: t.grid.norm(1, dim=-1) + torch.linalg.vector_norm(t.grid, math.inf, -1),
    "two axes": lambda t: t.x.unflatten(-1, (2, 3, 6)).sum((2, 4)),
    "extremes of ties": lambda t: torch.stack([*t.ties.max(-1), *t.ties.min(-1), *t.odd.max(-1), *t.odd.min(-1)], -1),
    "top k": lambda t: torch.cat([*t.x.topk(5), *t.x.topk(2, largest=False), t.odd.topk(4).values], -1),
    "top k of rows": lambda t: torch.cat(t.grid.topk(2, 2), -1),
    "sorts": lambda t: torch.cat([*t.ties.sort(stable=True), *t.ties.sort(stable=True, descending=True)], -1),
    "sort with NaN": lambda t: t.odd.sort().values,
    "cumsum": lambda t: t.grid.cumsum(-1) + t.grid.cumsum(2),
    "gather": lambda t: t.odd.gather(-1, t.best),
    "gather of rows": lambda t: t.grid.gather(2, t.best[..., None, :] % 4),
    "scatter": lambda t: t.x.scatter(-1, t.best, t.y) + torch.zeros_like(t.x).scatter(-1, t.best, 1),
    "scatter_add": lambda t: t.x.scatter_add(-1, t.best // 12, t.y),
    "one_hot": lambda t: F.one_hot(t.best, WIDTH),
    "integers": lambda t: torch.cat([(t.best - 17) % 5, (t.best - 17) // 5, (t.x > 0).sum(-1, keepdim=True) * 3], -1),
    "lookups": lambda t: torch.cat([t.constant[t.best - 20].flatten(2), t.constant[t.best, t.best.flip(-1)]], -1),
    "a second table": lambda t: t.model.second(t.ids) + t.model.second(t.ids.where(t.ids < 20, 0)),
    "tables by computed indices": lambda t: t.model.second(t.best),
    "moves": lambda t: F.pad(t.grid.roll(2, -1).flip(2).repeat(1, 1, 2, 1), (1, 2), value=7.0).repeat_interleave(2, 2),
    "assignments": assigned,
    "a linear on each row": lambda t: t.model.linear(t.grid),
    "short products": lambda t: t.y[..., :16].unflatten(-1, (4, 4)) @ t.grid,
    "long products": lambda t: t.grid @ t.y.unflatten(-1, (9, 4)),
    "a stack of constants": lambda t: t.grid[..., None, :] @ t.constant[:5].view(4, 9, 5),
    "complex rope": complex_rope,
    "slots": lambda t: t.x * t.constant[2 : 2 + t.ids.shape[1]] + torch.arange(3, 3 + t.ids.shape[1])[:, None],
    "mask and positions": lambda t: t.constant[t.positions.masked_fill(t.mask == 0, 1)] * t.mask[..., None],
    "flattened positions": lambda t: t.constant.index_select(0, t.positions.flatten()),
    "copies end to end": lambda t: (t.x.flatten(0, 1).repeat(3, 1) * 2).view(3, -1, WIDTH).sum(0),
    "heads in the batch": lambda t: (
        t.grid.transpose(1, 2).flatten(0, 1).softmax(-1).unflatten(0, (-1, 4)).transpose(1, 2)
    ),
}


def example(batch, length):
    ids = torch.randint(ROWS, (batch, length), generator=torch.Generator().manual_seed(0))
    return ids, torch.ones_like(ids), torch.arange(length).repeat(batch, 1)


def session_of(model, batch, capacity):
    bound = bind(canonical(model, *example(3, 7)), Machine(kernels=Kernels.CPP))
    return batch_on(NativeSession, derive_step(bound), batch, capacity)


@pytest.fixture(scope="module")
@torch.no_grad()
def results():
    """Each op's results in the native step and in torch, for every token at each of three positions."""
    model = Ops(OPS.values())
    session, ids = session_of(model, ROWS, 4), (torch.arange(ROWS)[:, None] + torch.arange(4)) % ROWS
    mask, positions = (ids % 7 != 0).long(), ids % 11 + torch.arange(4)
    cuts = (slice(0, 2), slice(2, 3), slice(3, 4))
    actual = torch.stack([session.advance(ids[:, x], positions[:, x], mask[:, x]).clone() for x in cuts], 1)
    expected = model(ids, mask, positions)[:, 1:]
    return dict(zip(OPS, zip(*(x.split(model.widths, -1) for x in (actual, expected)), strict=True), strict=True))


@pytest.mark.parametrize("name", OPS)
def test_an_op_gives_what_torch_gives(results, name):
    is_elementary = name in (*UNARY.split(), *BINARY.split())  # these are right even where they are tiny
    torch.testing.assert_close(*results[name], rtol=1e-5, atol=1e-37 if is_elementary else 1e-5, equal_nan=True)


def test_threads_share_the_columns_of_a_lone_tokens_wide_ops(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)

    def wide(t):
        row = t.x.repeat(1, 1, 500)[..., 1:]
        return row.scatter_add(-1, t.best // 4 * 2000 + 5, t.y) * t.y[..., :1] + row.abs()

    model, inputs = Ops([wide]), example(2, 2)
    actual = session_of(model, 2, 2).advance(inputs[0], inputs[2])
    torch.testing.assert_close(actual, model(*inputs)[:, -1])


def test_an_index_out_of_range_gives_nan():
    model = Ops([lambda t: t.x.gather(-1, t.ids[..., None]), lambda t: t.model.second(t.ids * 2)[..., :1]])
    bound = bind(canonical(model, *(x % 9 for x in example(3, 7))), Machine(kernels=Kernels.CPP))
    ids = torch.tensor([[3], [30], [40]])
    logits = batch_on(NativeSession, derive_step(bound), 3, 1).advance(ids, ids * 0)
    assert logits.isnan().tolist() == [[False, False], [False, True], [True, True]]


@pytest.mark.parametrize(
    ("function", "words"),
    [(lambda t: t.ids * 1_000_003 % 7, "too large for float32"), (lambda t: t.x.double() * 3, "torch.float64")],
)
def test_what_float32_cannot_hold_is_refused(function, words):
    with pytest.raises(KernelBuildError, match=words):
        session_of(Ops([function, lambda t: t.x]), 1, 4)


ACROSS = {
    "cumsum": lambda t: t.x.cumsum(1),
    "a mean over the batch": lambda t: t.x - t.x.mean(0),
    "a maximum of all": lambda t: t.x / t.x.max(),
    "softmax": lambda t: t.x.transpose(1, 2).softmax(-1),
    "roll": lambda t: t.x.roll(1, 1),
    "roll of all": lambda t: t.x.roll(1),
    "flip": lambda t: t.x.flip(1),
    "a shift by padding": lambda t: F.pad(t.x, (0, 0, 1, -1)),
    "the first token": lambda t: t.x + t.x[:, :1],
    "sort": lambda t: t.x.sort(1).values,
    "gather": lambda t: t.x.gather(1, t.best % 2),
    "gather from a table's first rows": lambda t: t.constant.gather(1, t.best.flatten(0, 1)),
    "index": lambda t: t.x[:, t.positions[0]],
    "scatter": lambda t: t.x.scatter(1, t.best % 2, 1.0),
    "the length as a value": lambda t: t.x * t.ids.shape[1],
    "a table's last rows": lambda t: t.x + t.constant[-t.ids.shape[1] :],
    "the batch's numbers": lambda t: t.ids + torch.arange(t.ids.shape[0])[:, None],
    "a reshape that mixes": lambda t: t.x.transpose(1, 2).reshape(t.x.shape),
    "batch and length swapped": lambda t: t.x.transpose(0, 1).flatten(0, 1).view(t.x.shape),
    "two orders added": lambda t: t.x.transpose(0, 1).flatten(0, 1) + t.y.flatten(0, 1),
    "copies read as neighbours": lambda t: t.x.flatten(0, 1).repeat(2, 1).view(-1, 2, WIDTH),
    "scores": lambda t: t.x @ t.y.mT,
    "a product over positions": lambda t: t.x.mT @ t.y,
    "noise": lambda t: t.x + torch.rand_like(t.x),
}


def test_ops_that_look_across_tokens_are_not_positionwise():
    program = canonical(Ops([*ACROSS.values(), lambda t: t.x + t.y], joins=False), *example(3, 7))
    calls = ([node for node in reachable([y]) if node.op == "call_function"] for y in program.outputs)
    passed = [name for name, nodes in zip([*ACROSS, "sum"], calls, strict=True) if all(map(is_positionwise, nodes))]
    assert passed == ["sum"]
