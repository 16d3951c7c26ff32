"""Batches on a chosen kind of session, and models with each kind of state."""

import functools
import itertools
from unittest import mock

import torch
from models import language_model

import qcompile
from qcompile.runtime.batch import Batch
from qcompile.runtime.cpu import NativeSession
from qcompile.runtime.speculation import speculator


def batch_on(kind, step, size, capacity, *more):
    return Batch(
        lambda positions: kind(step, positions) if kind is NativeSession else kind(step, *more), size, capacity
    )


def assert_drafts_change_nothing(q, steps, tolerance=0.0, count=30, **call):
    """Force a text that loops, with a slip now and then, so that lookup's drafts are both right and wrong."""
    start = call["input_ids"].shape[1]

    def looping(ids, scores):
        at = ids.shape[1] - start
        return scores.index_fill(1, torch.tensor([10 + at % 3 + 20 * (at % 11 == 8)], device=ids.device), 1e9)

    call |= {"max_new_tokens": count, "logits_processor": [looping], "output_logits": True}
    expected = q.generate(**call, return_dict_in_generate=True, prompt_lookup_num_tokens=0)
    steps.clear()
    with mock.patch.multiple(speculator, perf_counter=itertools.count().__next__, _COSTS={}):  # all steps cost alike
        found = q.generate(**call, return_dict_in_generate=True, prompt_lookup_num_tokens=3)
    torch.testing.assert_close(found.logits, expected.logits, rtol=0, atol=tolerance)
    assert 4 in (size for _, size in steps)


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
