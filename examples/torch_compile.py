"""Quantize under `torch.compile`, and keep transformers' own `generate`. An argument names another model."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from qcompile.backend import report  # only for the report: torch finds the backend by itself

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
tokenizer, model = AutoTokenizer.from_pretrained(source), AutoModelForCausalLM.from_pretrained(source)
model.forward = torch.compile(model.forward, backend="qcompile", options={"scheme": "W8A16"}, dynamic=True)

inputs = tokenizer("The capital of France is", return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=8, min_new_tokens=8)
print(tokenizer.decode(output[0]))
print(report(model).summary())
