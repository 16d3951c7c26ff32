"""Quantize a text classifier, save it, and open the folder with a pipeline of transformers.

Usage: python examples/sentiment.py [MODEL]
"""

import sys
import tempfile

from transformers import pipeline

import qcompile

source = sys.argv[1] if len(sys.argv) > 1 else "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

with tempfile.TemporaryDirectory() as folder:
    qcompile.compile(source, "W8A16").save(folder)
    classify = pipeline("text-classification", folder)

texts = ["A warm and funny film.", "I left after twenty minutes."]
results = classify(texts)
for text, result in zip(texts, results, strict=True):
    print(f"{result['label']} {result['score']:.3f}  {text}")
