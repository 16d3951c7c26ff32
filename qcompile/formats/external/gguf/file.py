"""Open a GGUF file, or all the parts of a split one. Nothing in a header is believed before it is checked.

The gguf package's reader takes seconds for a large vocabulary, and loops over whatever count a header claims.
"""

import itertools
import math
import mmap
import struct
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType as ValueType
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.external.gguf.blocks import BLOCK_TYPES, FLOAT_TYPES, encoding_for, from_blocks
from qcompile.formats.pretrained.gguf_names import choose, names_in, part_names
from qcompile.ir.encodings import PackedWeight, ScalarEncoding

# Gemma's header, one of the largest, has 16 MB, and 1.3 million items in its arrays.
_MAX_HEADER_BYTES, _MAX_ITEMS, _MAX_ENTRIES, _MAX_AXES = 2**27, 2**22, 2**16, 4
_SCALARS = {kind: np.dtype(x).newbyteorder("<") for kind, x in gguf.GGUFReader.gguf_scalar_to_np.items()}
_U32, _U64 = struct.Struct("<I"), struct.Struct("<Q")
_OTHER_FILES = {  # by their first bytes
    (b"version https://git-lfs",): "is a Git LFS pointer, and not the file itself. Run git lfs pull",
    (b"<!doctype", b"<html", b"<?xml"): "is a web page. Download the file itself, from a link with /resolve/ in it",
    (b"lmgg", b"fmgg", b"tjgg"): "is in GGML's format, which came before GGUF. Get a GGUF file of the model",
}
_OTHER_KINDS = {  # by general.type, or else general.architecture
    ("mmproj", "clip", "clip-vision", "projector"): "a projector for pictures or sound (mmproj)",
    ("adapter",): "a LoRA adapter",
    ("imatrix",): "an importance matrix",
    ("controlvector",): "a control vector",
}


@dataclass(frozen=True, eq=False)
class GgufTensor:
    """A tensor that is read only when asked for."""

    kind: Type
    shape: tuple[int, ...]  # in torch's order
    data: np.ndarray = field(repr=False)  # the mapped bytes, `[rows, bytes of a row]`. All axes but the last are rows
    mapping: mmap.mmap = field(repr=False)

    @property
    def encoding(self) -> ScalarEncoding | None:
        """The encoding of `packed()`. `None` for a tensor of floats."""
        return None if self.kind in FLOAT_TYPES else encoding_for(self.kind, len(self.data), self.shape[-1])

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of `floats()`."""
        return FLOAT_TYPES.get(self.kind, torch.float32)

    def packed(self, rows: slice | Tensor = slice(None)) -> PackedWeight:
        """Read these rows of a quantized tensor, in this order."""
        weight = from_blocks(self.kind, self.data[rows if isinstance(rows, slice) else rows.numpy()])
        self._release()
        return weight

    def floats(self) -> Tensor:
        """Read the whole tensor in its shape, and dequantize it if need be."""
        values = self.packed().dequantize() if self.encoding else torch.tensor(self.data).view(self.dtype)
        self._release()
        return values.reshape(self.shape)

    def _release(self) -> None:
        """Unmap the pages that were read, which would otherwise count as the process's memory beside their copy."""
        if sys.platform != "win32":
            self.mapping.madvise(mmap.MADV_DONTNEED)


@dataclass(frozen=True)
class GgufFile:
    path: Path  # of the first part
    metadata: Mapping[str, Any] = field(repr=False)  # plain numbers, texts and lists
    tensors: Mapping[str, GgufTensor] = field(repr=False)


def open_gguf(path: Path) -> GgufFile:
    """Open a model from its file, from any part of a split file, or from a folder that holds only one model."""
    if path.is_dir():
        path = path / choose(names_in(path), None, str(path))[0]
    paths = [path.with_name(name) for name in part_names(path.name)]
    if missing := [x.name for x in paths if not x.exists()] if len(paths) > 1 else []:
        raise QCompileError(
            f"{path} is one of {len(paths)} parts of a split file, and {', '.join(missing[:5])} "
            f"{'is' if len(missing) == 1 else 'are'} missing. Put all the parts in one folder."
        )
    parts = [_open_part(x) for x in paths]
    metadata, tensors = parts[0].metadata, {name: x for part in parts for name, x in part.tensors.items()}
    total = metadata.get("split.tensors.count", len(tensors))
    for index, part in enumerate(parts):
        number, count = part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1
        if (number, count) != (index, len(parts)):
            raise QCompileError(
                f"{part.path} does not fit its name: its header has split.no={number!r:.20} and "
                f"split.count={count!r:.20}. The parts of a split file are named NAME-00001-of-0000N.gguf and so on."
            )
        if part.metadata.get("split.tensors.count", total) != total:
            raise QCompileError(f"{part.path} is a part of another model than {paths[0].name}. Download both again.")
    if (held := sum(len(part.tensors) for part in parts)) != total or held != len(tensors):
        raise QCompileError(
            f"The parts of {paths[0]} do not belong together: they should hold {total!r:.20} tensors, and hold {held} "
            f"under {len(tensors)} names. Download them again."
        )
    return GgufFile(paths[0], metadata, tensors)


class _Refusal(Exception):
    """What is wrong with a file, as the rest of a sentence that starts with its path."""


def _open_part(path: Path) -> GgufFile:
    try:
        if not path.is_file():
            raise _Refusal("is not a file" if path.exists() else "does not exist")
        if not path.stat().st_size:
            raise _Refusal("is empty. Download it again")
        with path.open("rb") as file:
            return GgufFile(path, *_Header(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)).read())
    except _Refusal as error:
        raise QCompileError(f"{path} {error}.") from None
    except OSError as error:
        raise QCompileError(f"{path} cannot be read: {error.strerror}.") from error


def _damaged(problem: str) -> _Refusal:
    return _Refusal(f"is truncated or damaged: {problem}. Download it again")


class _Header:
    """Reads a header from its start. Each method's `what` says in an error what was being read."""

    def __init__(self, content: mmap.mmap) -> None:
        self.content, self.position, self.items = content, 0, 0
        self.end = min(len(content), _MAX_HEADER_BYTES)

    def read(self) -> tuple[dict[str, Any], dict[str, GgufTensor]]:
        self.check_start()
        tensor_count, key_count = (self.count(what, 12, _MAX_ENTRIES) for what in ("tensors", "metadata keys"))
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            if (key := self.text("a metadata key")) in metadata:
                raise _damaged(f"it has the key {key!r:.80} twice")
            metadata[key] = self.value(f"the value of {key!r:.80}")
        for names, what in _OTHER_KINDS.items():
            if metadata.get("general.type") in names or metadata.get("general.architecture") in names:
                raise _Refusal(f"is {what}, and not a model. Give the model's own file")
        entries = [self.entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", gguf.GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise _damaged(f"its general.alignment is {alignment!r:.20}, which is no power of two")
        return metadata, self.tensors(entries, self.position + -self.position % alignment)

    def check_start(self) -> None:
        if self.content[:4] != b"GGUF":
            start = self.content[:256].removeprefix(b"\xef\xbb\xbf").lstrip().lower()
            problem = next((x for starts, x in _OTHER_FILES.items() if start.startswith(starts)), None)
            raise _Refusal(problem or f"is not a GGUF file: it starts with {self.content[:4]!r}")
        self.position = 4
        if (version := self.number(_U32, "the version")) not in (2, 3):
            if version and version % 2**16 == 0:
                raise _Refusal("is big-endian. Convert it with the gguf package's gguf-convert-endian")
            raise _Refusal(f"has version {version} of GGUF, and only versions 2 and 3 are read")

    def skip(self, size: int, what: str) -> int:
        """Pass over `size` bytes, and return where they start."""
        if (start := self.position) + size > self.end:
            limit = "the file holds" if start + size > len(self.content) else "a header may have"
            raise _damaged(f"its header claims more than {limit}: {size:,} bytes at byte {start:,} for {what}")
        self.position += size
        return start

    def number(self, form: struct.Struct, what: str) -> int:
        return form.unpack_from(self.content, self.skip(form.size, what))[0]

    def count(self, what: str, size: int, limit: int) -> int:
        """Read how many things follow, each of at least `size` bytes."""
        if (count := self.number(_U64, f"the number of {what}")) * size > len(self.content) - self.position:
            raise _damaged(f"its header claims more than the file holds: {count:,} {what}")
        if count > limit:
            raise _damaged(f"its header claims {count:,} {what}, which is more than any model has")
        return count

    def text(self, what: str) -> str:
        start = self.skip(self.number(_U64, what), what)
        return self.content[start : self.position].decode(errors="replace")

    def value(self, what: str) -> Any:
        if (kind := self.number(_U32, what)) != ValueType.ARRAY:
            return self.values(kind, 1, what)[0]
        kind = self.number(_U32, what)
        self.items += (count := self.count(f"items in {what}", 1, _MAX_ITEMS - self.items))
        return self.values(kind, count, what)

    def values(self, kind: int, count: int, what: str) -> list[Any]:
        if kind == ValueType.STRING:
            return [self.text(what) for _ in range(count)]
        if (dtype := _SCALARS.get(kind)) is None:  # type: ignore[call-overload]
            raise _damaged(f"{what} has {'nested arrays' if kind == ValueType.ARRAY else f'the unknown type {kind}'}")
        return np.frombuffer(self.content, dtype, count, self.skip(count * dtype.itemsize, what)).tolist()

    def entry(self) -> tuple[int, str, tuple[int, ...], Type]:
        """Read a tensor's offset, name, shape and type."""
        what = f"the tensor {(name := self.text('the name of a tensor'))!r:.80}"
        if (axes := self.number(_U32, what)) > _MAX_AXES:
            raise _damaged(f"its header claims {axes:,} dimensions for {what}")
        shape = tuple(reversed([self.number(_U64, what) for _ in range(axes)])) or (1,)
        if (kind := self.number(_U32, what)) not in (*FLOAT_TYPES, *BLOCK_TYPES):
            found = next((f"the type {x.name}" for x in Type if x == kind), f"the unknown type {kind}")
            known = ", ".join(x.name for x in (*BLOCK_TYPES, *FLOAT_TYPES))
            raise _Refusal(f"has {what} in {found}, which is not read. Pick a file that has only {known}")
        if 0 in shape or shape[-1] % gguf.GGML_QUANT_SIZES[Type(kind)][0]:
            raise _damaged(f"{what} has the shape {list(shape)}, which blocks of {Type(kind).name} do not fill")
        return self.number(_U64, what), name, shape, Type(kind)

    def tensors(self, entries: list[tuple[int, str, tuple[int, ...], Type]], start: int) -> dict[str, GgufTensor]:
        tensors, spans = {}, []
        for offset, name, shape, kind in entries:
            size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
            if (end := start + offset + size) > len(self.content):
                raise _damaged(
                    f"its header claims more than the file holds: the tensor {name!r:.80} of shape {list(shape)} would "
                    f"end at byte {end:,} of {len(self.content):,}"
                )
            if name in tensors:
                raise _damaged(f"it has the tensor {name!r:.80} twice")
            data = np.frombuffer(self.content, np.uint8, size, start + offset)
            tensors[name] = GgufTensor(kind, shape, data.reshape(math.prod(shape[:-1]), -1), self.content)
            spans.append((offset, offset + size, name))
        # Otherwise a small file could describe a model of any size.
        for (_, end, one), (offset, _, other) in itertools.pairwise(sorted(spans)):
            if offset < end:
                raise _damaged(f"the tensors {one!r:.80} and {other!r:.80} overlap")
        return tensors
