"""Write GGUF for llama.cpp, which has a fixed graph for each architecture. Codes go unchanged into its blocks."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.assets import CARD, Assets, is_tokenizer_file
from qcompile.formats.card import SOURCE_HEADING
from qcompile.formats.external.checkpoint import Checkpoint, encoding_of
from qcompile.formats.external.encoding_limits import EncodingLimits, IntLimits, TableLimits
from qcompile.formats.external.gguf.blocks import BLOCK, FLOAT_TYPES, to_blocks, type_for
from qcompile.formats.external.gguf.configs import describe
from qcompile.formats.external.gguf.general import add_general
from qcompile.formats.external.gguf.layout import HEAD, TABLE, Layout
from qcompile.formats.external.gguf.modelfile import MODELFILE, frame_of, modelfile
from qcompile.formats.external.gguf.rope import FACTOR_TENSORS
from qcompile.formats.external.gguf.sampling import add_sampling
from qcompile.formats.external.gguf.vocabulary import Vocabulary
from qcompile.formats.external.limits import Limits
from qcompile.formats.external.recover import NoPlaceError, Template
from qcompile.formats.external.skeleton import Skeleton
from qcompile.formats.external.writing import GGUF_SUFFIX, Writer
from qcompile.ir.encodings import Iq4Encoding, KQuantEncoding, Mxfp4Encoding, Zero
from qcompile.ir.encodings.blocks import SUPER_BLOCK
from qcompile.ir.encodings.levels import IQ4
from qcompile.ir.layers import QuantizedLayer
from qcompile.ir.program import Constant, Program
from qcompile.report import Skip, some
from qcompile.scheme import Scheme
from qcompile.system.progress import track

_TYPES_OF_FLOATS = {dtype: kind for kind, dtype in FLOAT_TYPES.items()}
_INTEGERS = IntLimits(bits=(4, 5), symmetric_bits=(8,), zeros=tuple(Zero), block=BLOCK, short_groups=True)


class GgufWriter(Writer):
    limits = Limits(
        (
            *(_INTEGERS, EncodingLimits(KQuantEncoding), EncodingLimits(Iq4Encoding)),
            *(EncodingLimits(Mxfp4Encoding, block=BLOCK), TableLimits(levels=IQ4, block=BLOCK)),
        ),
        packs_tables=True,
        transposed=True,
        served=False,
        towers=True,  # they are left out, so their encoding does not matter
    )

    def check_architecture(self, skeleton: Skeleton) -> None:
        describe(skeleton.model)

    def exceptions(self, template: Template, scheme: Scheme) -> Iterator[tuple[str, Scheme | None, str]]:
        _, _, layouts = describe(template.skeleton.model)
        for name, site in template.sites.items():
            if not (layout := layouts.get(site.parameter)):
                continue
            run = _run(layout)
            if layout.needs_float32:
                yield name, None, "GGUF holds it in float32"
            elif run % BLOCK and not site.is_table:
                yield name, None, f"GGUF's blocks of {BLOCK} do not tile its runs of {run} inputs, so it stays in float"
            elif run % SUPER_BLOCK and not site.columns % SUPER_BLOCK and scheme.is_gguf:
                bits = min(x for x in _INTEGERS.widths if x >= scheme.bits)
                why = f"GGUF reorders its inputs in runs of {run}, so it takes {bits} bits in blocks of {BLOCK}"
                yield name, Scheme(bits, BLOCK, symmetric=bits not in _INTEGERS.bits, encoding="int"), why

    def vocabulary(self, assets: Assets) -> Vocabulary:
        try:
            return Vocabulary.of(assets)
        except QCompileError as error:
            raise QCompileError(
                f"llama.cpp could not chat with this model: {str(error).rstrip('.')}. Compile it with a tokenizer= "
                "that it has, or pick another format. export with allow='no_vocabulary' writes a file for token ids."
            ) from None

    def as_stored(self, checkpoint: Checkpoint, skeleton: Skeleton) -> Checkpoint:
        _, _, layouts = describe(skeleton.model)
        layers = {
            name: replace(layer, order=None) if _is_ordered(layer, layout) else layer
            for name, layer in checkpoint.layers.items()
            if (layout := layouts.get(checkpoint.sites[name].parameter)) and not layout.needs_float32
        }
        return replace(checkpoint, layers=layers)

    def checkpoint(self, template: Template, program: Program, assets: Assets) -> Checkpoint:
        checkpoint = super().checkpoint(template, program, assets)
        with self._refusing():
            list(_tensors(checkpoint, skeleton := template.skeleton))
            towers = [name for name in skeleton.state if name not in describe(skeleton.model)[2]]
            if needed := sorted(set(towers) - set(skeleton.unused())):
                raise QCompileError(f"text passes through {some('tensor', needed)}, which llama.cpp has no place for")
        if towers:
            why = "a GGUF file holds only the language model, so it takes only text"
            checkpoint = checkpoint.with_skips(Skip("the tower for pictures or sound", why))
        if not checkpoint.carried:
            return checkpoint
        skip = Skip(some("tensor", list(checkpoint.carried)), "llama.cpp refuses tensors that it does not know")
        return replace(checkpoint, carried={}).with_skips(skip)

    def write(
        self, checkpoint: Checkpoint, skeleton: Skeleton, assets: Assets, vocabulary: Any, path: Path
    ) -> list[Skip]:
        # The files whose content is not in GGUF's metadata, such as a licence.
        others = {name: x for name, x in assets.files.items() if name not in ("config.json", "generation_config.json")}
        others = {name: x for name, x in others.items() if not (vocabulary and is_tokenizer_file(name))}
        if path.suffix == GGUF_SUFFIX:
            _write_file(checkpoint, skeleton, assets, vocabulary, path)
            if SOURCE_HEADING.encode() not in others.get(CARD, b""):  # the rest of the card is in the metadata
                others.pop(CARD, None)
            why = "a GGUF file has no place for them. Export to a folder"
            return [Skip(some("file", list(others), 20), why)] if others else []
        path.mkdir()
        _write_file(checkpoint, skeleton, assets, vocabulary, path / (weights := f"model{GGUF_SUFFIX}"))
        frame, left_out = None, []
        try:
            frame = frame_of(vocabulary.tokenizer) if vocabulary and vocabulary.tokenizer.chat_template else None
        except QCompileError as error:
            left_out.append(
                Skip(f"the chat template from Ollama's {MODELFILE}", f"{error}. Write its TEMPLATE by hand")
            )
        Assets(others | {MODELFILE: modelfile(weights, frame, assets.json("generation_config.json"))}).write(path)
        return left_out


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: tuple[int, ...]
    kind: Type
    content: Callable[[], Tensor]


def _write_file(checkpoint: Checkpoint, skeleton: Skeleton, assets: Assets, vocabulary: Any, path: Path) -> None:
    _, metadata, _ = describe(skeleton.model)
    writer, tensors = gguf.GGUFWriter(path, metadata.arch), list(_tensors(checkpoint, skeleton))
    writer.add_file_type(_file_type(tensors))
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add_general(writer, assets, vocabulary, path.stem)
    for key, value in metadata.values.items():
        if key in FACTOR_TENSORS:
            tensors.append(_Tensor(key, (len(value),), Type.F32, functools.partial(torch.tensor, value)))
        else:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(metadata.name(key), value, kind)
    add_sampling(writer, assets.json("generation_config.json"))
    if vocabulary:
        vocabulary.write(writer)
    else:
        writer.add_tokenizer_model("none")
        if (stops := assets.json("generation_config.json").get("eos_token_id")) is not None:
            writer.add_array("tokenizer.ggml.eos_token_ids", stops if isinstance(stops, list) else [stops])
    for tensor in tensors:
        like = torch.zeros((), dtype=torch.uint8).expand(gguf.quant_shape_to_byte_shape(tensor.shape, tensor.kind))
        writer.add_tensor_info(tensor.name, like.shape, like.numpy().dtype, like.numel(), tensor.kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in track(tensors, "Writing"):
            writer.write_tensor_data(tensor.content().cpu().flatten().view(torch.uint8).numpy())
    finally:
        writer.close()


def _tensors(checkpoint: Checkpoint, skeleton: Skeleton) -> Iterator[_Tensor]:
    """List the file's tensors, or refuse. None is read yet."""
    family, _, layouts = describe(skeleton.model)
    layouts = {name: layout for name, layout in layouts.items() if not skeleton.skips(name)}
    values = {name: checkpoint.floats.get(name) or checkpoint.layers[name.removesuffix(".weight")] for name in layouts}
    weights = {layouts[name].name: x if isinstance(x, Constant) else x.weight for name, x in values.items()}
    is_tied = weights[HEAD] is weights[TABLE]
    if family.head == "tied" and not is_tied:
        raise NoPlaceError(f"llama.cpp takes the embedding table for the head of {family.arch}, and this one differs")
    for name, layout in layouts.items():
        if layout.name == HEAD and is_tied and family.head != "own":
            continue
        value = values[name]
        kind, content = _floats(value, layout) if isinstance(value, Constant) else _blocks(value, layout, name)
        for part, shape in layout.shapes().items():
            yield _Tensor(part, shape, kind, functools.partial(_part, content, layout, part))


_Content = Callable[[Tensor], Tensor]  # of these rows of a layout's matrix


def _part(content: _Content, layout: Layout, part: str) -> Tensor:
    return content(layout.parts()[part].flatten())


def _floats(value: Constant, layout: Layout) -> tuple[Type, _Content]:
    kind = Type.F32 if layout.needs_float32 else _TYPES_OF_FLOATS.get(value.type.dtype, Type.F32)
    return kind, lambda rows: layout.to_matrix(value.stored().cpu())[rows].to(FLOAT_TYPES[kind])


def _blocks(layer: QuantizedLayer, layout: Layout, name: str) -> tuple[Type, _Content]:
    if layout.needs_float32:
        return Type.F32, lambda rows: layer.folded().cpu()[rows]
    kind, columns = type_for(encoding_of(layer)), None if _is_ordered(layer, layout) else layout.columns()
    assert kind is not None
    size = gguf.GGML_QUANT_SIZES[kind][0]
    if columns is not None and _run(layout) % size:
        raise NoPlaceError(
            f"llama.cpp reorders the inputs of {name} in runs of {_run(layout)}, within {kind.name} blocks"
        )

    def content(rows: Tensor) -> Tensor:
        data = to_blocks(layer.weight.load()[rows], name)
        return data if columns is None else data.view(len(rows), layout.width // size, -1)[:, columns[::size] // size]

    return kind, content


def _run(layout: Layout) -> int:
    """How many neighbouring columns of a parameter always stay together in the file."""
    if (columns := layout.columns()) is None:
        return layout.width
    return math.gcd(layout.width, *(columns.diff() != 1).nonzero().flatten().add(1).tolist())


def _is_ordered(layer: QuantizedLayer, layout: Layout) -> bool:
    """Whether a layer's columns are already in the file's order, as they are when it was read from GGUF."""
    columns = layout.columns()
    return layer.order is not None and columns is not None and torch.equal(layer.order.load().long().cpu(), columns)


def _file_type(tensors: list[_Tensor]) -> gguf.LlamaFileType:
    """llama.cpp's name for a mix of types: that of most of the layers' weights, with M if some have more bits."""
    weights = Counter[Type]()
    for tensor in (x for x in tensors if x.name.startswith("blk.") and len(x.shape) > 1):
        weights[tensor.kind] += math.prod(tensor.shape)
    usual = max(weights.keys() - FLOAT_TYPES.keys() or weights, key=weights.__getitem__)
    bytes_each = {kind: size / block for kind, (block, size) in gguf.GGML_QUANT_SIZES.items()}
    is_mixed = any(bytes_each[kind] > bytes_each[usual] for kind in weights if kind not in FLOAT_TYPES)
    names = (f"MOSTLY_{usual.name}{end}" for end in ("", "_M" if is_mixed else "_S", "_MOE"))
    return gguf.LlamaFileType[next((x for x in names if x in gguf.LlamaFileType.__members__), "ALL_F32")]
