"""The tensor files of a transformers checkpoint, single or sharded."""

import json
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.artifact.records import Malformed
from qcompile.formats.artifact.shards import Shard, cpu_copy, fill_shards, save_shard
from qcompile.ir.program import Constant

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
PICKLES = ("pytorch_model.bin", "qmodel.pt")
SHARD_BYTES = 2**31  # writing holds one shard in memory

_INDEX = "model.safetensors.index.json"
_MAX_JSON_BYTES = 2**27


def read_json(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError("it is missing, or too large")
        if not isinstance(data := json.loads(path.read_bytes()), dict):
            raise ValueError("it holds no JSON object")
    except (OSError, ValueError, RecursionError) as error:
        raise QCompileError(f"{path.name} cannot be read: {error!s:.200}") from error
    return data


class Tensors:
    """A checkpoint's tensors, read when they are asked for. Those that nobody takes are unexpected."""

    def __init__(self, folder: Path, rename: Callable[[str], str], first: str | None = None) -> None:
        """`first` is the file or the index to start from, if that is known."""
        self._all: dict[str, Constant] = {}
        self._taken: set[str] = set()
        self._keys: dict[str, str] = {}
        self._is_mapped = False
        for path in _files(folder, first):
            for key, constant in (_safetensors if path.suffix == ".safetensors" else _pickled)(path):
                if self._all.setdefault(rename(key), constant) is not constant:
                    raise QCompileError(f"it holds the tensor {key} twice")
                self._keys[rename(key)] = key
            self._is_mapped |= path.suffix != ".safetensors"

    def __contains__(self, name: str) -> bool:
        return name in self._all

    def under(self, prefix: str) -> list[str]:
        return [name for name in self._all if name.startswith(prefix)]

    def take(self, name: str, shape: Sequence[int] | None = None, dtypes: Collection[torch.dtype] = ()) -> Constant:
        """Kernels index a weight by its format alone, so each tensor is held to the shape that the config implies."""
        if name not in self._all:
            raise QCompileError(f"it lacks the tensor {name}")
        found = self._all[name].type
        if shape is not None and found.shape != tuple(shape):
            raise QCompileError(f"{name} has shape {list(found.shape)}, but its config implies {list(shape)}")
        if dtypes and found.dtype not in dtypes:
            raise QCompileError(f"{name} is {found.dtype}, not {' or '.join(map(str, dtypes))}")
        self._taken.add(name)
        return self._all[name]

    def keep(self, name: str) -> Constant:
        """A tensor that outlives its file. A pickle is mapped, and could be written over."""
        return Constant.of(self.take(name).stored()) if self._is_mapped else self.take(name)

    def key(self, name: str) -> str:
        """What its file calls it."""
        return self._keys[name]

    def left(self) -> list[str]:
        return [name for name in self._all if name not in self._taken]


def first_weights(names: Collection[str]) -> str | None:
    """The file or the index that transformers would start from. Older GPTQ checkpoints name their file as they like."""
    others = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    order = [
        "model.safetensors",
        _INDEX,
        *others * (len(others) == 1),
        PICKLES[0],
        f"{PICKLES[0]}.index.json",
        *PICKLES,
    ]
    return next((name for name in order if name in names), None)


def _files(folder: Path, first: str | None) -> list[Path]:
    if (first := first or first_weights([path.name for path in folder.iterdir() if path.is_file()])) is None:
        raise QCompileError(f"it has neither model.safetensors nor {_INDEX}")
    if (found := folder / first).suffix != ".json":
        return [found]
    if not isinstance(places := read_json(found).get("weight_map"), dict):
        raise QCompileError(f"{found.name} has no weight_map")
    shards = sorted(set(map(str, places.values())))
    for shard in shards:
        if "/" in shard or "\\" in shard or not (folder / shard).is_file():
            raise QCompileError(f"{found.name} names {shard!r:.200}, which is not a file in the folder")
    return [folder / shard for shard in shards]


def _safetensors(path: Path) -> list[tuple[str, Constant]]:
    try:
        return Shard(path).constants()
    except (Malformed, OSError) as error:
        raise QCompileError(f"{path.name} cannot be read: {error}") from None


def _pickled(path: Path) -> Iterator[tuple[str, Constant]]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, OSError, EOFError) as error:
        raise QCompileError(f"{path.name} is damaged, or is a pickle that holds more than tensors") from error
    if not isinstance(content, Mapping):
        raise QCompileError(f"{path.name} holds no tensors by name")
    for key, value in content.items():
        # HQQ's own file nests each layer's tensors, with its settings as plain values.
        nested = {f"{key}.{part}": x for part, x in value.items()} if isinstance(value, Mapping) else {key: value}
        for name, item in nested.items():
            if isinstance(item, Tensor | torch.Size | int | float):
                yield str(name), Constant.of(torch.as_tensor(item).detach())


def write_tensors(tensors: Iterable[tuple[str, Tensor]], folder: Path) -> None:
    """Write tensors as they come, under the file names that transformers looks for."""
    shards: list[list[str]] = []
    total = 0
    for shard in fill_shards(((name, cpu_copy(x, x.dtype)) for name, x in tensors), SHARD_BYTES):
        save_shard(shard, folder / f"{len(shards)}.part", {"format": "pt"})  # the final name needs the count
        shards.append(list(shard))
        total += sum(x.nbytes for x in shard.values())
        shard.clear()  # free it before the next one fills

    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2))
