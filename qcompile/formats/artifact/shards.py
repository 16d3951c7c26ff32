"""Read and write safetensors shards, for the artifact and for other tools' checkpoints."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.artifact.records import Malformed, shown
from qcompile.formats.artifact.vocabulary import lookup
from qcompile.ir.program import Constant, TensorType
from qcompile.system.digests import is_small

K = TypeVar("K")
V = TypeVar("V", Constant, Tensor)

STORED_DTYPES = {
    "BOOL": torch.bool,
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
}


def fill_shards(items: Iterable[tuple[K, V]], limit: int) -> Iterator[dict[K, V]]:
    """Group tensors, in order, into shards of at most `limit` bytes. A larger tensor gets a shard of its own."""
    shard: dict[K, V] = {}
    room = limit
    for key, value in items:
        if shard and value.nbytes > room:
            yield shard
            shard, room = {}, limit
        shard[key] = value
        room -= value.nbytes
    if shard:
        yield shard


def cpu_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Copy a tensor for safetensors, which takes only those that are contiguous and share no memory."""
    return torch.empty(tensor.shape, dtype=dtype, device="cpu").copy_(tensor.detach())


def save_shard(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    save_file(tensors, path, metadata)
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors leaves it private, whatever the umask


class Shard:
    """An open shard. It is read, not mapped, so nothing of it is resident but the tensors that are in use.

    It stays readable if its file is deleted or replaced, as by saving a loaded model over its own folder.
    `check_rest` is called before the first tensor that is not small is read.
    """

    def __init__(self, path: Path, check_rest: Callable[[], None] | None = None) -> None:
        self.path, self._check_rest = path, check_rest
        try:
            self._file: Any = safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            raise Malformed(f"it is not a safetensors file ({error!s:.200})") from None
        self.keys = frozenset(self._file.keys())

    def type_of(self, key: str) -> TensorType:
        if key not in self.keys:
            raise Malformed(f"{self.path.name} has no tensor {shown(key)}")
        view = self._file.get_slice(key)
        return TensorType(tuple(view.get_shape()), lookup(STORED_DTYPES, view.get_dtype(), "stored dtype"))

    def constants(self) -> list[tuple[str, Constant]]:
        return [(key, Constant(self.type_of(key), partial(self.read, key))) for key in sorted(self.keys)]

    def expect(self, key: str, type: TensorType) -> None:
        if (found := self.type_of(key)) != type:
            raise Malformed(f"the tensor {shown(key)} in {self.path.name} is {found}, not {type}")

    def read(self, key: str, index: tuple[int | slice, ...] = ()) -> Tensor:
        if (check := self._check_rest) and not is_small(self.type_of(key).shape):
            check()
            self._check_rest = None
        try:
            return self._file.get_slice(key)[index] if index else self._file.get_tensor(key)
        except (SafetensorError, OSError) as error:
            raise QCompileError(f"{self.path} has changed since it was loaded ({error}). Load it again.") from error
