"""Quantize a `CrossEncoder`, save it, and rank passages with the saved model.

Usage: python examples/reranking.py [MODEL]
"""

import sys
import tempfile

from sentence_transformers import CrossEncoder

import qcompile

source = sys.argv[1] if len(sys.argv) > 1 else "cross-encoder/ms-marco-MiniLM-L6-v2"
quantized = qcompile.compile(CrossEncoder(source), "W8A16")  # a CrossEncoder too
print(quantized.report.summary())

with tempfile.TemporaryDirectory() as folder:
    quantized.save(folder)
    model = CrossEncoder(folder)

query = "How many people live in Berlin?"
passages = ["Berlin is known for its museums.", "Berlin has about 3.5 million inhabitants.", "Bees make honey."]
ranking = model.rank(query, passages)
for entry in ranking:
    print(f"{entry['score']:7.2f}  {passages[entry['corpus_id']]}")
