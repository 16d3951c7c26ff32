"""PEFT models to test with. Their adapters are random and large, so that ignoring one cannot pass."""

import copy

import pytest
import torch
from models import relative_error, tokens

peft = pytest.importorskip("peft")

IDS = tokens()


def with_peft(base, config=None, seed=1, **settings):
    """A copy of `base` with a trained-looking adapter: by default a LoRA on every linear but the head."""
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
    model = peft.get_peft_model(copy.deepcopy(base), config or peft.LoraConfig(**defaults | settings))
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in (x for x in model.parameters() if x.requires_grad):
            parameter.add_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model.eval()


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


@torch.no_grad()
def error(actual, expected, **inputs):
    inputs = inputs or {"input_ids": IDS}
    return relative_error(actual(**inputs).logits, expected(**inputs).logits)


def greedy(model, ids=IDS):
    return model.generate(
        input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, do_sample=False
    ).tolist()
