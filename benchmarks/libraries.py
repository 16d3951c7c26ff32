"""Run saved artifacts in their usual libraries, in a new process, and compare them with the originals.

Usage: python benchmarks/libraries.py [--scheme W8A16] [--sound FILE.wav] [--keep FOLDER] [MODEL ...]

The sound is speech in a 16-bit mono WAV file at 16 kHz. With none, Whisper hears five seconds of silence.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
import wave
from pathlib import Path

import numpy as np

import qcompile

SUBJECTS = ["The film", "This restaurant", "My new phone", "The train to Berlin"]
REMARKS = ["was a delight from start to finish.", "let me down badly.", "is fine, I suppose.", "costs far too much."]
TEXTS = [f"{subject} {remark}" for subject in SUBJECTS for remark in REMARKS]
QUERIES = ["Is the restaurant expensive?", "Did they enjoy the movie?"]


def embedder(source, _):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(source, device="cpu")
    return lambda: model.encode(TEXTS)


def reranker(source, _):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(source, device="cpu")
    return lambda: model.predict([(query, text) for query in QUERIES for text in TEXTS]).reshape(len(QUERIES), -1)


def classifier(source, _):
    from transformers import pipeline

    classify = pipeline("text-classification", source, device="cpu")
    return lambda: classify(TEXTS, batch_size=len(TEXTS))


def transcriber(source, sound):
    from transformers import pipeline

    transcribe = pipeline("automatic-speech-recognition", source, device="cpu")
    return lambda: transcribe(sound, num_beams=1, language="en")["text"]


def cosines(ours, theirs):
    return f"lowest cosine with the original's embedding {(ours * theirs).sum(-1).min():.5f}"


def scores(ours, theirs):
    same = (ours.argmax(-1) == theirs.argmax(-1)).sum()
    return (
        f"scores within {abs(ours - theirs).max():.3f} over a range of {np.ptp(theirs):.1f}; {same} same best passages"
    )


def labels(ours, theirs):
    pairs = list(zip(ours, theirs, strict=True))
    same, gap = sum(x["label"] == y["label"] for x, y in pairs), max(abs(x["score"] - y["score"]) for x, y in pairs)
    return f"{same} of {len(pairs)} same labels; scores within {gap:.4f}"


def words(ours, theirs):
    return f"the same text, {ours!r}" if ours == theirs else f"{ours!r}, and not {theirs!r}"


MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (embedder, cosines),
    "cross-encoder/ms-marco-MiniLM-L6-v2": (reranker, scores),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (classifier, labels),
    "openai/whisper-tiny": (transcriber, words),
}


def seconds(run):
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def compare(source, folder, sound):
    opened, described = MODELS[source]
    ours, theirs = opened(str(folder), sound), opened(source, sound)
    agreement = described(ours(), theirs())
    speedup = statistics.median(seconds(theirs) / seconds(ours) for _ in range(3))
    print(f"{source}: {agreement}; {speedup:.2f} times as fast", flush=True)


def read_sound(path):
    if path is None:
        return np.zeros(5 * 16_000, dtype=np.float32)
    with wave.open(path) as file:
        if (file.getnchannels(), file.getsampwidth(), file.getframerate()) != (1, 2, 16_000):
            sys.exit(f"{path} is not 16-bit mono sound at 16 kHz.")
        return np.frombuffer(file.readframes(file.getnframes()), np.int16).astype(np.float32) / 2**15


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--scheme", default="W8A16")
    parser.add_argument("--sound")
    parser.add_argument("--keep", type=Path, help="save the artifacts in this folder")
    parser.add_argument("--saved", type=Path, help="only compare the artifacts that --keep left in this folder")
    given = parser.parse_args()
    if given.saved:
        for source in given.models:
            compare(source, given.saved / Path(source).name, read_sound(given.sound))
        return
    with tempfile.TemporaryDirectory() as scratch:
        root = given.keep or Path(scratch)
        for source in given.models:
            qcompile.compile(source, given.scheme).save(root / Path(source).name)
        subprocess.run([sys.executable, __file__, *sys.argv[1:], "--saved", root], check=True)


if __name__ == "__main__":
    main()
