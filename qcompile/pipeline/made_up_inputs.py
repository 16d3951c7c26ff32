"""Make up calls of a graph from its example: new token ids, pictures, speech or noise, with all else kept as it is."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, Self

import sympy
import torch
from torch import Generator, Tensor, nn
from torch.fx import Node

from qcompile.calibration import synthetic
from qcompile.calibration.batch import Batch
from qcompile.calibration.samples import Sample
from qcompile.calibration.walk import float_linears
from qcompile.errors import QCompileError, first_line
from qcompile.formats.assets import Assets
from qcompile.ir.nodes import args_of, reachable, weight_of
from qcompile.ir.ops import RESHAPES, aten, qc
from qcompile.ir.program import Program, constant_of, is_constant, is_tensor, shape_of, type_of
from qcompile.ir.signature import Axis, Input
from qcompile.passes.layer_grids import tables_and_heads
from qcompile.pipeline.request import Request
from qcompile.report import Report

_LENGTHS = (48, 256)  # of rows of text
_MOST_CALLS = 16  # of a graph whose batch size is fixed
_MOST_ELEMENTS = 1 << 24  # of any one activation
_TELLING_ROWS = 32
_MOST_WORK = 3  # times the work of running `tokens` through every layer
_SPEECH_RATE = 16_000
_SPOKEN = (3, 20)  # seconds
# The names that transformers gives these inputs.
_IDS, _MASKS = ("input_ids", "decoder_input_ids"), ("attention_mask", "decoder_attention_mask")
_KEEP_ROWS = (*RESHAPES, aten._to_copy.default, aten.clone.default, aten.contiguous.default, aten.slice.Tensor)


class _Kind(Enum):
    KEPT = auto()  # a mask, positions, lengths or a setting
    TOKENS = auto()  # a text's
    INDICES = auto()  # of a table, and of unknown meaning
    PICTURE = auto()
    WAVE = auto()
    SPECTROGRAM = auto()
    FEATURES = auto()  # floats of unknown meaning


def is_familiar(program: Program, request: Request) -> bool:
    """Whether a whole model takes only text, pictures or speech, so that made-up inputs resemble real ones."""
    pairs = zip(program.inputs, program.signature.inputs, strict=True)
    kinds = {_kind(node, spec, names_its_inputs(request.model)) for node, spec in pairs} - {_Kind.KEPT}
    return bool(kinds) and _Kind.FEATURES not in kinds


def takes_pictures(program: Program) -> bool:
    return any(
        _kind(*pair, True) is _Kind.PICTURE for pair in zip(program.inputs, program.signature.inputs, strict=True)
    )


def names_its_inputs(model: nn.Module) -> bool:
    """Whether the names of the model's inputs say what they hold, as transformers' do."""
    return hasattr(model, "main_input_name") and hasattr(model, "config")


def _kind(node: Node, spec: Input, is_named: bool) -> _Kind:
    if not spec.dtype.is_floating_point:
        if spec.default is not None or not spec.shape or spec.dtype is torch.bool or not _table_length(node):
            return _Kind.KEPT
        return _Kind.INDICES if not is_named else _Kind.TOKENS if spec.name in _IDS else _Kind.KEPT
    if len(spec.shape) < 2 or "mask" in spec.name or _becomes_an_index(node):
        return _Kind.KEPT
    named = {
        ("pixel_values", 4): _Kind.PICTURE,
        ("input_values", 2): _Kind.WAVE,
        ("input_features", 3): _Kind.SPECTROGRAM,
    }
    return named.get((spec.name, len(spec.shape)), _Kind.FEATURES) if is_named else _Kind.FEATURES


def _table_length(ids: Node) -> int:
    """The rows of the shortest table in which these very values are looked up, or 0."""
    same = reachable([ids], lambda node: (x for x in node.users if x.target in _KEEP_ROWS))
    lookups = (x for node in same for x in node.users if x.target is aten.embedding.default and args_of(x)[1] is node)
    return min((size for x in lookups if isinstance(size := shape_of(weight_of(x))[0], int)), default=0)


def _becomes_an_index(x: Node) -> bool:
    """Whether floats are cast to integers before any product. Other values could then be out of range."""
    early = reachable([x], lambda node: (y for y in node.users if is_tensor(y) and y.target is not aten.linear.default))
    casts = (node for node in early if node.target is aten._to_copy.default)
    return any(type_of(y).dtype in (torch.int32, torch.int64) and _is_float(args_of(y)[0]) for y in casts)


def _is_float(x: Node) -> bool:
    return type_of(x).dtype.is_floating_point


@dataclass(frozen=True, eq=False)
class Source:
    """What a model that names its inputs says about them. The default is for a graph that says nothing."""

    config: Any = None
    assets: Assets = field(default_factory=Assets)
    report: Report = field(default_factory=Report)
    has_example: bool = True  # from the user, which may be a real input

    @classmethod
    def of(cls, request: Request, report: Report) -> Self:
        if not names_its_inputs(request.model):
            return cls()
        return cls(request.model.config, request.assets, report, not (request.call and request.call.is_made_up))

    @functools.cached_property
    def tokenizer(self) -> Any:
        """`None` if there is none, or if it takes no plain text."""
        try:
            if (found := self.assets.tokenizer()) is not None:
                found(synthetic.COMMON_WORDS)
            return found
        except Exception as error:  # noqa: BLE001  (tokenizers raises the base class itself)
            self.report.skip("the tokenizer, in making up text", f"{first_line(error):.200}")
            return None

    @functools.cached_property
    def processor(self) -> Any:
        try:
            return self.assets.processor()
        except QCompileError as error:  # it needs code or a package that is not here
            self.report.skip("the processor, in making up data", f"{first_line(error):.200}")
            return None


class Inputs:
    """Makes up the calls of one graph. `example` is its flat inputs in one call."""

    def __init__(self, program: Program, example: Sequence[Tensor], seed: int, source: Source | None = None) -> None:
        self._program, self._specs, self._example = program, program.signature.inputs, [x.cpu() for x in example]
        self._generator, self._source = Generator().manual_seed(seed), source or Source()
        is_named = self._source.config is not None
        self._kinds = [_kind(node, spec, is_named) for node, spec in zip(program.inputs, self._specs, strict=True)]
        for index, x in enumerate(self._example):
            if not x.numel() or (self._kinds[index] is _Kind.FEATURES and _is_a_mask(x)):
                self._kinds[index] = _Kind.KEPT

    def batches(self, tokens: int) -> Iterator[Batch]:
        """Calls in which most layers see about `tokens` rows. There are none if no input can be varied."""
        varied = [x for x, kind in zip(self._example, self._kinds, strict=True) if kind is not _Kind.KEPT]
        if not varied:
            return
        batch = self._axes(range(len(self._specs)), 0, len(varied[0]))
        shapes = [self._text_sizes(length) for length in _LENGTHS] if _Kind.TOKENS in self._kinds else [{}]
        for sizes in shapes:
            count = self._count(sizes | _all_at(batch, 1), tokens / len(shapes))
            rows = _all_at(batch, count)
            sizes = sizes | rows
            for _ in range(min(-(-count // max(rows.values(), default=1)), _MOST_CALLS)):
                yield Batch(self._program.signature.checked([self._input(i, sizes) for i in range(len(self._specs))]))

    def as_sample(self, batch: Batch) -> Sample:
        return Sample("made-up data", kwargs=self._program.signature.arguments.fill(iter(batch.inputs)))

    def _text_sizes(self, length: int) -> dict[str, int]:
        """Lengthen each text whose other inputs, such as its mask, can follow."""
        configs = [self._source.config, getattr(self._source.config, "text_config", None)]
        limits = (
            getattr(x, name, None) for x in configs for name in ("max_position_embeddings", "max_target_positions")
        )
        length = min([length, *(max(1, x - 2) for x in limits if isinstance(x, int) and x > 0)])  # some count from 2
        texts = [i for i, kind in enumerate(self._kinds) if kind is _Kind.TOKENS and self._example[i].ndim == 2]
        follow = {*texts, *(i for i, x in enumerate(self._specs) if x.default is not None or x.name in _MASKS)}
        others, sizes = set(range(len(self._specs))) - follow, dict[str, int]()
        for size in (self._example[i].shape[1] for i in texts):
            if not any(self._axes(others, axis, size) for axis in (1, 2)):
                sizes |= _all_at(self._axes(follow, 1, size), length)
        return sizes

    def _axes(self, inputs: Iterable[int], axis: int, size: int) -> list[Axis]:
        """The dynamic axes in one place that have one size in the example. Inputs that broadcast name them apart."""
        found = (self._specs[i].shape[axis] for i in inputs if self._example[i].shape[axis : axis + 1] == (size,))
        return [x for x in found if isinstance(x, Axis)]

    def _shape(self, index: int, sizes: dict[str, int]) -> list[int]:
        pairs = zip(self._specs[index].shape, self._example[index].shape, strict=True)
        return [sizes.get(axis.name, size) if isinstance(axis, Axis) else size for axis, size in pairs]

    def _count(self, sizes: dict[str, int], tokens: float) -> int:
        """How many calls of these sizes give most weights `tokens` rows, as far as that is not too much work."""
        shapes = (zip(shape_of(x), self._shape(i, sizes), strict=True) for i, x in enumerate(self._program.inputs))
        values = {symbol: size for shape in shapes for symbol, size in shape if isinstance(symbol, sympy.Symbol)}

        @functools.cache
        def rows(shape: tuple[Any, ...]) -> int:
            count = sympy.sympify(math.prod(shape)).xreplace(values)
            return max(1, int(count)) if sympy.sympify(count).is_number else 1

        linears = set(float_linears(self._program))
        linears = linears - tables_and_heads(self._program) or linears
        layers = sorted((rows(shape_of(x)[:-1]), constant_of(weight_of(x)).numel) for x in linears)
        counts, weights = torch.tensor(layers, dtype=torch.float64).T
        few = counts[(weights.cumsum(0) < weights.sum() / 4).sum()]
        wanted = math.ceil(tokens / max(few, counts @ weights / weights.sum() / _MOST_WORK))
        held = (x for x in reachable(args_of(x)[0] for x in linears) if is_tensor(x) and not is_constant(x))
        largest = max((rows(shape_of(x)) for x in held if x.target is not qc.patches.default), default=1)
        return min(wanted, max(1, _MOST_ELEMENTS // largest))

    def _input(self, index: int, sizes: dict[str, int]) -> Tensor:
        spec, kind, x, shape = self._specs[index], self._kinds[index], self._example[index], self._shape(index, sizes)
        for axis, size in enumerate(shape):
            x = x if size == x.shape[axis] else x.index_select(axis, torch.arange(size) % x.shape[axis])
        if kind is _Kind.KEPT:
            is_longer = x.shape[1:] != self._example[index].shape[1:]
            if spec.name in _MASKS and x.ndim == 2 and self._source.config:
                return torch.ones_like(x)
            return spec.default_for(x) if is_longer else x
        if kind in (_Kind.TOKENS, _Kind.INDICES):
            return self._ids(index, x).to(spec.dtype)
        media = {_Kind.PICTURE: self._pictures, _Kind.WAVE: self._sounds, _Kind.SPECTROGRAM: self._sounds}.get(kind)
        made = media(x.float(), spec.name) if media else None
        return (self._features(x.float(), self._example[index].float()) if made is None else made).to(spec.dtype)

    def _ids(self, index: int, like: Tensor) -> Tensor:
        vocabulary = min(_table_length(self._program.inputs[index]), torch.iinfo(like.dtype).max)
        if self._kinds[index] is _Kind.INDICES:
            return torch.randint(vocabulary, like.shape, generator=self._generator)
        rows, length = like.shape[:-1].numel(), like.shape[-1]
        ids = synthetic.likely_tokens(rows, length, vocabulary, self._source.tokenizer, self._generator)
        if self._specs[index].name != _IDS[0]:
            prompt = [x for choices in self._prompt() if (x := [y for y in choices if y in range(vocabulary)])]
            picked = (torch.tensor(x)[synthetic.ranks(len(x), rows, self._generator, power=2)] for x in prompt)
            ids = torch.column_stack([*picked, ids[:, int(bool(prompt) and ids[0, 0] in prompt[0]) :], ids])[:, :length]
        return ids.reshape(like.shape)

    def _prompt(self) -> list[list[Any]]:
        """The tokens that `generate` may put at each of a decoder's first positions. Every later token reads those."""
        settings = self._source.assets.json("config.json") | self._source.assets.json("generation_config.json")
        choices = {0: [settings.get("decoder_start_token_id")], 1: [settings.get("forced_bos_token_id")]}
        for place, name in enumerate(("lang_to_id", "task_to_id"), 1):
            choices |= {place: sorted(settings[name].values())} if settings.get(name) else {}
        forced = dict(settings.get("forced_decoder_ids") or ())
        return [[forced[place]] if forced.get(place) is not None else x for place, x in choices.items()]

    def _pictures(self, like: Tensor, name: str) -> Tensor:
        pictures = torch.stack([synthetic.picture(like.shape[1:], self._generator) for _ in like])
        processor = getattr(self._source.processor, "image_processor", self._source.processor)
        mean, deviation = (
            torch.tensor(getattr(processor, x, None) or []).flatten() for x in ("image_mean", "image_std")
        )
        if len(mean) == len(deviation) == like.shape[1]:
            is_scaled = getattr(processor, "do_normalize", True)
            return (pictures - mean[:, None, None]) / deviation[:, None, None] if is_scaled else pictures
        return _resembling(pictures, like) if self._source.has_example else (pictures - 0.5) / 0.25

    def _sounds(self, like: Tensor, name: str) -> Tensor | None:
        """Speech, through the model's feature extractor. `None` where a spectrogram cannot be had from that."""
        extractor = getattr(self._source.processor, "feature_extractor", self._source.processor)
        rate, rows = getattr(extractor, "sampling_rate", 0), []
        if not rate and like.ndim == 2:
            waves = torch.stack([synthetic.speech(like.shape[1], _SPEECH_RATE, self._generator) for _ in like])
            return _resembling(waves, like)
        for row in like if rate else ():
            seconds = torch.empty(()).uniform_(*_SPOKEN, generator=self._generator)
            wave = synthetic.speech(len(row) if row.ndim == 1 else int(seconds * rate), rate, self._generator)
            made = extractor(wave.numpy(), sampling_rate=rate, return_tensors="pt").get(name, row[None, :0])[0]
            if made.ndim != row.ndim or not made.numel():
                return None
            for axis, size in enumerate(row.shape):  # its length in time is the example's
                made = made.index_select(axis, torch.arange(size) % made.shape[axis])
            rows.append(made)
        return torch.stack(rows) if rows else None

    def _features(self, like: Tensor, example: Tensor) -> Tensor:
        """Blends of the example with noise, at many scales and offsets, since real inputs may be unlike it."""

        def each(draw: Callable[..., Tensor]) -> Tensor:
            """One number for each row, or for each picture."""
            rows = like.shape[: 1 if like.ndim > 3 else -1]
            return draw(rows, generator=self._generator).view(*rows, *[1] * (like.ndim - len(rows)))

        size = next((float(x) for x in (1.5 * example.abs().median(), example.square().mean().sqrt()) if x > 0), 1.0)
        # A few rows with no outlier are probably placeholders, so only their order of magnitude counts.
        is_telling = example.shape[:-1].numel() >= _TELLING_ROWS or bool(example.abs().max() > 10 * size)
        sizes = size if is_telling else (16.0 ** round(math.log(size, 16))) ** each(torch.rand)  # from that to 1
        noise = torch.randn(like.shape, generator=self._generator)
        if like.ndim == 4 and like.shape[1] in (1, 3) and min(like.shape[2:]) >= 32:
            for row in noise[::2][:_MOST_CALLS]:
                row.copy_(4 * synthetic.picture(row.shape, self._generator) - 2)
        share, offset = each(torch.rand).square() * is_telling, each(torch.randn) * each(torch.rand)
        made = (share * like + sizes * ((1 - share.square()).sqrt() * noise + offset)) * 2 ** (
            8 * each(torch.rand) - 5.5
        )
        return made.abs() if example.min() >= 0 else made  # the model may take its root or its logarithm


def _is_a_mask(x: Tensor) -> bool:
    """Whether floats hold only zeros and ones, both of them, or a mark for what is hidden."""
    return bool(not (x.abs() < 1e4).all() or (x.min() == 0 and x.max() == 1 and ((x == 0) | (x == 1)).all()))


def _all_at(axes: Sequence[Axis], size: int) -> dict[str, int]:
    """Give the axes the size nearest to `size` that all of them take."""
    size = max([min([size, *(x.high for x in axes if x.high)]), *(x.low for x in axes)])
    return dict.fromkeys((x.name for x in axes), size)


def _resembling(x: Tensor, example: Tensor) -> Tensor:
    """`x` with the example's mean and spread, unless that has no spread."""
    spread = example.std(correction=0)
    return (x - x.mean()) / x.std(correction=0).clamp(min=1e-9) * (spread if spread > 0 else 1.0) + example.mean()
