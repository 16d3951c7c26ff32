"""Save a quantized model, and load it again. Loading needs neither the float checkpoint nor the model's class.

Usage: python examples/save_and_load.py [MODEL]
"""

import sys
import tempfile

import torch

import qcompile

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = qcompile.compile(source, "W8A16")

with tempfile.TemporaryDirectory() as folder:
    model.save(folder)
    loaded = qcompile.load(folder, device="cpu")

inputs = loaded.tokenizer("The capital of France is", return_tensors="pt")
print("the same bits:", torch.equal(loaded(**inputs).logits, model(**inputs).logits))
print(loaded.tokenizer.decode(loaded.generate(**inputs, max_new_tokens=16)[0]))
