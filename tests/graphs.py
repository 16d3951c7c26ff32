"""Canonical programs for the tests of passes. Capture is the slow part, so each family is captured once."""

import functools
from collections import Counter

import torch
from models import Nameless, language_model, randomize, relative_error, tokens
from torch import nn

from qcompile.calibration.batch import Batch
from qcompile.frontend import capture
from qcompile.frontend.capture import Captured, capture_module
from qcompile.ir.interpreter import run
from qcompile.passes.canonicalize import canonicalize


def capture_language_model(model):
    """The program, with example tokens and the model's logits on them."""
    return Captured(capture.capture_empty_language_model(model), *capture.language_example(model))


class Function(nn.Module):
    """`function(self, *inputs)`, with random parameters of the given shapes and any submodules."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part if isinstance(part, nn.Module) else nn.Parameter(torch.ones(part)))
        randomize(self)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def canonical(model, *inputs):
    program = capture_module(model, inputs, {}).program
    canonicalize(program)
    return program


@functools.cache
def _family(name, changes):
    if name == "nameless":
        model = randomize(Nameless())
        return model, canonical(model, tokens())
    model = language_model(name, **dict(changes))
    program = capture_language_model(model).program
    canonicalize(program)
    return model, program


def family(name, **changes):
    """The model, which must not be changed, and a copy of its program."""
    model, program = _family(name, tuple(changes.items()))
    return model, program.copy()


def inputs_for(program, ids):
    return [ids, torch.ones_like(ids), torch.arange(ids.shape[1]).expand_as(ids)][: len(program.inputs)]


def batches_for(program, count=2):
    return [Batch(inputs_for(program, tokens(4, 32, seed))) for seed in range(10, 10 + count)]


@torch.no_grad()
def error_against(model, program, *inputs):
    """Of the program's first output. A language model needs no inputs."""
    if inputs:
        return relative_error(run(program, inputs)[0], model(*inputs))
    expected = model(ids := tokens(3, 17, seed=5))
    return relative_error(run(program, inputs_for(program, ids))[0], getattr(expected, "logits", expected))


def ops_of(program):
    calls = (node for node in program.graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    return Counter(node.target.overloadpacket.__name__ for node in calls)
