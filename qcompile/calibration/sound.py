"""The sound of a record, read from memory or from this machine's files. No URL is fetched."""

import io
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from qcompile.calibration.pictures import local_path
from qcompile.errors import QCompileError

SECONDS = 30  # of a recording that are read, which is all that Whisper takes


def read_sound(source: Any, folder: Path, rate: int) -> tuple[np.ndarray, bool]:
    """One channel at `rate` samples a second, and whether its end was cut off.

    `source` is a path, a file's bytes, or a dict as `datasets` has them: with `array` and `sampling_rate`, or either of
    those two.
    """
    try:
        import soundfile
        import soxr
    except ImportError as error:
        raise QCompileError("reading sound needs soundfile and soxr: pip install 'qcompile[sound]'.") from error
    try:
        if isinstance(source, Mapping) and source.keys() >= {"array", "sampling_rate"}:
            wave, own = np.asarray(source["array"], np.float32), int(source["sampling_rate"])
            wave = np.atleast_2d(wave).T  # `datasets` has the channels first
        else:
            source = (source.get("bytes") or source.get("path")) if isinstance(source, Mapping) else source
            if not isinstance(source, str | bytes | PathLike):
                raise TypeError("give a file's path, or a dict with 'array' and 'sampling_rate'")
            name = io.BytesIO(source) if isinstance(source, bytes) else local_path(str(source), folder)
            with soundfile.SoundFile(name) as file:
                wave, own = file.read(SECONDS * file.samplerate + 1, "float32", always_2d=True), file.samplerate
        if not wave.size:
            raise ValueError("it is empty")
        return soxr.resample(wave[: SECONDS * own].mean(1), own, rate), len(wave) > SECONDS * own
    except (soundfile.SoundFileError, OSError, TypeError, ValueError) as error:
        raise QCompileError(f"the sound {source!r:.60} cannot be read: {str(error).rstrip('.')}.") from error
