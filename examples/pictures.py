"""Quantize a vision-language model, and ask it about a picture.

Usage: python examples/pictures.py [MODEL [PICTURE]]
"""

import sys

from PIL import Image, ImageDraw

import qcompile

source = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolVLM-256M-Instruct"
model = qcompile.compile(source, qcompile.Scheme(bits=4, group_size=64))  # with no pictures, the tower gets 8 bits
print(model.report.summary())

if len(sys.argv) > 2:
    picture = Image.open(sys.argv[2]).convert("RGB")
else:
    picture = Image.new("RGB", (512, 128), "white")
    ImageDraw.Draw(picture).circle((256, 64), 50, fill="red")

question = [{"type": "image", "image": picture}, {"type": "text", "text": "What is in this picture?"}]
inputs = model.processor.apply_chat_template(
    [{"role": "user", "content": question}],
    add_generation_prompt=True,
    tokenize=True,
    return_dict=True,
    return_tensors="pt",
)
output = model.generate(**inputs, max_new_tokens=32, do_sample=False)
print(model.processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
