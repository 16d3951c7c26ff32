"""Make up token ids, pictures and speech that have the statistics of real ones, and no meaning."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

_FLAT_RANKS = 30  # Mandelbrot's offset in Zipf's law: about this many of the first ids are equally likely
COMMON_WORDS = "the of, and the. to a, in is. that was for it"  # far more so than their ids would suggest
_COMMON_SHARE = 0.35

_LEAVES = 300
_FRAME, _HOP = 0.032, 0.008  # seconds
_SOUNDS_A_SECOND = 10
_FORMANTS = ((250, 850), (800, 2400), (2200, 3200), (3200, 4200))  # the range of each, in Hz


@contextmanager
def _in_float32() -> Iterator[None]:
    """Set aside the caller's default dtype. In 16 bits there is no FFT, and a waveform's phase would be lost."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def likely_tokens(rows: int, length: int, vocabulary: int, tokenizer: Any, generator: Generator) -> Tensor:
    """`[rows, length]` ids by Zipf's law, since a tokenizer numbers common tokens first. `tokenizer` may be `None`."""
    words = _words(tokenizer, vocabulary)
    ids = words[ranks(len(words), rows * length, generator, offset=_FLAT_RANKS)]
    if tokenizer is None:
        return ids.view(rows, length)
    bare, framed = (
        torch.tensor(tokenizer(f" {COMMON_WORDS}", add_special_tokens=x)["input_ids"]) for x in (False, True)
    )
    if not len(bare) or framed.max() >= vocabulary:
        return ids.view(rows, length)
    common = bare[torch.randint(len(bare), ids.shape, generator=generator)]
    ids = common.where(torch.rand(ids.shape, generator=generator) < _COMMON_SHARE, ids).view(rows, length)
    # The special tokens around a text, such as [CLS] and [SEP], are where attention rests.
    first = int((framed == bare[0]).int().argmax())
    before, after = framed[:first], framed[first + len(bare) :]
    if len(before) + len(after) < length:
        ids[:, : len(before)], ids[:, length - len(after) :] = before, after
    return ids


def ranks(size: int, count: int, generator: Generator, *, offset: int = 1, power: int = 1) -> Tensor:
    """`count` numbers below `size`, whose chances fall as `(number + offset) ** -power`."""
    return torch.multinomial((torch.arange(size).float() + offset) ** -power, count, True, generator=generator)


def _words(tokenizer: Any, vocabulary: int) -> Tensor:
    """The ids of the tokens that are words, parts of words or ASCII characters, and so not special or rare."""
    named = {} if tokenizer is None else tokenizer.get_vocab()
    usual = (i for x, i in named.items() if (x.lstrip("#▁").isalnum() if len(x) > 1 else x.isascii()))
    found = sorted(i for i in usual if i < vocabulary)
    return torch.tensor(found) if len(found) > vocabulary // 4 else torch.arange(vocabulary)


@_in_float32()
def picture(shape: Sequence[int], generator: Generator) -> Tensor:
    """`[channels, height, width]` from 0 to 1: textured shapes of all sizes that overlap ("dead leaves")."""

    def uniform(*sizes: int) -> Tensor:
        return torch.rand(sizes, generator=generator)

    channels, height, width = shape
    side = max(height, width)
    y, x = torch.meshgrid(torch.arange(height) / side, torch.arange(width) / side, indexing="ij")
    count = int(_LEAVES ** (0.4 + 0.6 * uniform(1).item()))
    owner = torch.zeros(height, width, dtype=torch.int64)
    for leaf, (row, column, turn, stretch, form) in enumerate(uniform(count, 5).tolist(), 1):
        radius, (cos, sin) = 0.5 * leaf**-0.6, (math.cos(math.pi * turn), math.sin(math.pi * turn))
        dy, dx = y - row * height / side, x - column * width / side
        u, v = (cos * dx + sin * dy).abs() * 3**-stretch, (cos * dy - sin * dx).abs() * 3**stretch
        owner.masked_fill_((u.hypot(v) if form < 0.6 else u.maximum(v)) < radius, leaf)
    colours = (
        uniform(count + 1, 1) + uniform(1) * (uniform(count + 1, channels) - 0.5) + 0.2 * (uniform(channels) - 0.5)
    )
    shading = _pink((1, height, width), 1.5, generator) + 0.4 * _pink((channels, height, width), 1.5, generator)
    texture = _pink((1, height, width), 0.5 + 0.7 * uniform(1).item(), generator) * uniform(count + 1).square()[owner]
    flat = F.avg_pool2d(colours[owner].permute(2, 0, 1), 3, 1, 1, count_include_pad=False)
    return (0.1 + 0.7 * flat + 0.1 * shading + 0.15 * texture).clamp(0, 1)


def _pink(shape: tuple[int, int, int], slope: float, generator: Generator) -> Tensor:
    """Noise of unit variance, whose amplitude falls as `frequency ** -slope`."""
    frequency = torch.fft.fftfreq(shape[1])[:, None].hypot(torch.fft.rfftfreq(shape[2]))
    spectrum = torch.fft.rfft2(torch.randn(shape, generator=generator)) * (frequency**-slope).nan_to_num(posinf=0)
    noise = torch.fft.irfft2(spectrum, shape[1:])
    return noise / noise.square().mean().sqrt().clamp(min=1e-9)


@_in_float32()
def speech(samples: int, rate: int, generator: Generator) -> Tensor:
    """`[samples]` of babble, by the source-filter model: a buzz through moving formants, with hisses and pauses."""
    frame, hop = int(_FRAME * rate), int(_HOP * rate)
    length = max(samples, 2 * frame)
    frames, sounds = length // hop + 1, 2 + length * _SOUNDS_A_SECOND // rate

    def uniform(low: float, high: float, count: int = 1) -> Tensor:
        return low + (high - low) * torch.rand(count, generator=generator)

    which = (uniform(0.4, 1.6, sounds).cumsum(0)).float()
    which = torch.bucketize(torch.linspace(0, which[-1].item(), frames), which).clamp(max=sounds - 1)

    def held(values: Tensor, glide: int) -> Tensor:
        """A value for each sound becomes one for each frame."""
        return F.avg_pool1d(values.float()[which][None], glide, 1, glide // 2, count_include_pad=False)[0]

    def spectrum(wave: Tensor) -> Tensor:
        return torch.stft(wave / wave.std(), frame, hop, window=window, return_complex=True)

    window, hertz = torch.hann_window(frame), torch.fft.rfftfreq(frame, 1 / rate)[:, None]
    pitch = F.interpolate((uniform(90, 230) * held(uniform(0.8, 1.25, sounds), 25))[None, None], length, mode="linear")
    buzz = (pitch.flatten().double().cumsum(0) / rate).frac().float() - 0.5
    kind = uniform(0, 1, sounds)  # most are voiced, some hiss, and the rest are pauses
    tract = sum(1 / (1 + ((hertz - held(uniform(*band, sounds), 7)) / (40 + band[0] / 30)) ** 2) for band in _FORMANTS)
    voiced = spectrum(buzz) * tract * held((kind < 0.62) * uniform(0.2, 1, sounds), 3)
    band = (-(((hertz - held(uniform(2500, 7000, sounds), 3)) / 1500) ** 2)).exp()
    noise = spectrum(torch.randn(length, generator=generator))
    hiss = band * held((kind > 0.8) * uniform(0.01, 0.15, sounds), 3)
    room = 10 ** uniform(-3, -1.7) * (1 + hertz / 200) ** -0.7
    wave = torch.istft(voiced + noise * (hiss + room), frame, hop, window=window, length=length)[:samples]
    return wave / wave.abs().max() * 10 ** uniform(-1, 0)
