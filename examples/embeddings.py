"""Quantize an embedding model, save it, and open the folder with sentence-transformers.

Usage: python examples/embeddings.py [MODEL]
"""

import sys
import tempfile

from sentence_transformers import SentenceTransformer

import qcompile

source = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"

with tempfile.TemporaryDirectory() as folder:
    qcompile.compile(source, "W8A16").save(folder)
    model = SentenceTransformer(folder)

sentences = ["A man is playing a guitar.", "Someone makes music.", "The markets fell on Monday."]
embeddings = model.encode(sentences)
print(model.similarity(embeddings, embeddings))
