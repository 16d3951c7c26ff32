"""Quantize a transformers model to 4 bits, calibrated on text that it writes itself, and generate with it.

Usage: python examples/language_model.py [MODEL]
"""

import sys

import qcompile

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
model = qcompile.compile(source, qcompile.Scheme(bits=4, group_size=64), calibration="self")
print(model.report.summary())

chat = [{"role": "user", "content": "What is the capital of France?"}]
inputs = model.tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
output = model.generate(**inputs, max_new_tokens=32, do_sample=False)
print(model.tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
