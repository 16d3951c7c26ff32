"""Random operands for the causal convolution and the scan, and what each op gives by its definition, in float64."""

import itertools
import random

import torch
import torch.nn.functional as F


def conv_case(seed):
    """The operands, and which of them have a value for each token."""
    choose, generator = random.Random(seed).choice, torch.Generator().manual_seed(seed)
    batch, length, channels, taps = choose([1, 3]), choose([1, 2, 9, 70]), choose([1, 19, 64]), choose([1, 2, 4, 7])
    x, weight, bias = (
        torch.randn(shape, generator=generator) for shape in ((batch, length, channels), (channels, taps), (channels,))
    )
    return (x, weight, bias if seed % 2 else None), (True, False, False)


def convolved(x, weight, bias):
    padded = F.pad(x.double().mT, (weight.shape[1] - 1, 0))
    return F.conv1d(padded, weight.double()[:, None], None if bias is None else bias.double(), groups=len(weight)).mT


def scan_case(seed, length=None):
    """As `conv_case`. The seeds take turns at the delta rule, and at decays by head, by row and by element."""
    choose, generator = random.Random(seed).choice, torch.Generator().manual_seed(seed)
    tokens = choose([1, 2]), length or choose([1, 5, 33, 70])
    groups, keys, values = choose([1, 2]), choose([1, 5, 16]), choose([3, 16, 83])
    heads = groups * choose([1, 3])
    q, k = (F.normalize(torch.randn(*tokens, groups, keys, generator=generator), dim=-1) for _ in range(2))
    v = torch.randn(*tokens, heads, values, generator=generator)
    sides = [[(1, 1)], [(keys, 1), (1, 1)], [(keys, values), (1, values), (keys, 1)]][seed // 2 % 3]
    steps = -torch.rand(*tokens, heads, *choose(sides), generator=generator) * choose([0.05, 1, 30])
    rates = choose([None, torch.rand(heads, *choose(sides), generator=generator)])
    beta = 2 * torch.rand(*tokens, heads, generator=generator) if seed % 2 else None
    return (q, k, v, steps, rates, beta), (True, True, True, True, False, True)


def scanned(q, k, v, steps, rates, beta):
    q, k = (x.double().repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state, outputs = q.new_zeros(len(v), v.shape[2], k.shape[3], v.shape[3]), []
    for t in range(v.shape[1]):
        state, value = state * (steps[:, t].double() * (1 if rates is None else rates.double())).exp(), v[:, t].double()
        if beta is not None:
            value = beta[:, t, :, None] * (value - torch.einsum("bhk,bhkv->bhv", k[:, t], state))
        state = state + k[:, t, :, :, None] * value[:, :, None]
        outputs.append(torch.einsum("bhk,bhkv->bhv", q[:, t], state))
    return torch.stack(outputs, 1)


def random_cuts(length, seed):
    """Slices that cover `length` positions in order."""
    inner = random.Random(seed).sample(range(1, length), min(length - 1, seed % 5))
    return [slice(start, end) for start, end in itertools.pairwise([0, *sorted(inner), length])]
