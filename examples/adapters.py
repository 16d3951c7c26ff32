"""Run a LoRA in two ways: on a base that was quantized before it existed, and merged into that base. Needs peft.

Usage: python examples/adapters.py [MODEL]
"""

import sys
import tempfile

import peft
import torch
import transformers

import qcompile

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
base = qcompile.compile(source, "W8A16", rotate="online")
inputs = base.tokenizer("The password is swordfish.", return_tensors="pt")

# Teach a LoRA one sentence, on the float model.
original = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
tuned = peft.get_peft_model(original, peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear"))
optimizer = torch.optim.Adam(tuned.parameters(), lr=3e-3)
for _ in range(10):
    tuned(**inputs, labels=inputs["input_ids"]).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
expected = tuned.eval()(**inputs).logits.detach()

with tempfile.TemporaryDirectory() as folder:
    tuned.save_pretrained(folder)
    base.load_adapter(folder, adapter_name="password")  # nothing is quantized again
    merged = qcompile.compile(folder, "W8A16")  # or pass `tuned` itself


def error(model: qcompile.CompiledModel) -> float:
    return float((model(**inputs).logits - expected).norm() / expected.norm())


errors = {"loaded": error(base), "merged": error(merged)}
print(base.tokenizer.decode(base.generate(inputs["input_ids"][:, :3], max_new_tokens=4)[0]))
base.disable_adapters()
without = error(base)
print(f"distance from PEFT's logits: {errors}, and {without:.3f} without the adapter")
