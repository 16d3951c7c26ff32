"""Quantize Whisper, save it, and transcribe speech with a pipeline of transformers.

Usage: python examples/transcription.py [MODEL [SOUND_FILE]]

The pipeline reads a file with ffmpeg. With no file, it is given a second of silence.
"""

import sys
import tempfile

import numpy as np
from transformers import pipeline

import qcompile

source = sys.argv[1] if len(sys.argv) > 1 else "openai/whisper-tiny"
sound = sys.argv[2] if len(sys.argv) > 2 else np.zeros(16_000, dtype=np.float32)

with tempfile.TemporaryDirectory() as folder:
    qcompile.compile(source, "W8A16").save(folder)
    transcribe = pipeline("automatic-speech-recognition", folder)

result = transcribe(sound, num_beams=1, max_new_tokens=64)
print(result["text"])
