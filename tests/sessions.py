"""Batches on a chosen kind of session, and models with each kind of state."""

import functools

import torch
from models import language_model

import qcompile
from qcompile.runtime.batch import Batch
from qcompile.runtime.cpu import NativeSession


def batch_on(kind, step, size, capacity, *more):
    return Batch(
        lambda positions: kind(step, positions) if kind is NativeSession else kind(step, *more), size, capacity
    )


LONG = {"max_position_embeddings": 2048}
KINDS = {
    "dense": ("llama", LONG | {"dtype": torch.bfloat16}),
    "window": ("gemma3_text", LONG),
    "hybrid": ("qwen3_5_text", LONG),
}


@functools.cache
def pair(kind):
    """A model with one kind of state, and its compiled twin. The dense one is quantized, and the others are exact."""
    model = language_model(KINDS[kind][0], **KINDS[kind][1]).requires_grad_(False)
    scheme = qcompile.Scheme(4, 16) if kind == "dense" else "float"
    return model, qcompile.compile(model, scheme, rotate=(), kernels="cpp")
