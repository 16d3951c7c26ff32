"""Read and write the tensor files of a transformers checkpoint, single or sharded."""

import json
import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.formats.artifact.records import Malformed
from qcompile.formats.artifact.shards import Shard, cpu_copy, fill_shards, save_shard
from qcompile.formats.assets import read_json
from qcompile.ir.program import Constant

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
SHARD_BYTES = 2**31  # writing holds one shard in memory

_INDEX = "model.safetensors.index.json"
_SAFETENSORS, _PICKLES = ("model.safetensors", _INDEX), ("pytorch_model.bin", "pytorch_model.bin.index.json")
WEIGHT_FILES = (*_SAFETENSORS, *_PICKLES)  # in the order that transformers looks for them
HQQ_WEIGHTS = "qmodel.pt"
# The files in which older tools leave their settings, with the `quant_method` of each.
QUANTIZER_CONFIGS = {"quantize_config.json": "gptq", "quant_config.json": "awq", "hf_quant_config.json": "modelopt"}


class Tensors:
    """A checkpoint's tensors, read on demand. It tracks which were taken, so a reader can report the others."""

    def __init__(self, folder: Path, rename: Callable[[str], str], first: str | None = None) -> None:
        """`rename` maps a file's keys to the names used here. `first` is the weight file or index, if known."""
        self._all: dict[str, Constant] = {}
        self._taken: set[str] = set()
        self.file_keys: dict[str, str] = {}  # each tensor's name here, and its key in its file
        self._is_mapped = False
        for path in _files(folder, first):
            for key, constant in (_safetensors if path.suffix == ".safetensors" else _pickled)(path):
                if self._all.setdefault(rename(key), constant) is not constant:
                    raise QCompileError(f"it holds the tensor {key} twice")
                self.file_keys[rename(key)] = key
            self._is_mapped |= path.suffix != ".safetensors"

    def __contains__(self, name: str) -> bool:
        return name in self._all

    def take(self, name: str, shape: Sequence[int] | None = None, dtypes: Collection[torch.dtype] = ()) -> Constant:
        """Take a tensor, and check its shape and dtype: kernels index a weight by its format, with no bounds check."""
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
        """Take a tensor that must outlive its file. One in a memory-mapped pickle is copied, as the file may change."""
        return Constant.of(self.take(name).stored()) if self._is_mapped else self.take(name)

    def part(self, name: str, index: tuple[int | slice, ...]) -> Constant:
        """A part of one of the file's tensors, which is read without the rest."""
        whole: Any = self._all[name]  # a shard's `load` takes an index
        like = torch.empty(whole.type.shape, dtype=whole.type.dtype, device="meta")[index]
        return Constant(
            Constant.of(like).type, (lambda: whole.load()[index]) if self._is_mapped else partial(whole.load, index)
        )

    def exchange(self, old: Iterable[str], new: Mapping[str, Constant]) -> None:
        """Put tensors that are made from the `old` ones in their place."""
        for name in old:
            del self._all[name], self.file_keys[name]
            self._taken.discard(name)
        for name in new.keys() & self._all.keys():
            raise QCompileError(f"it holds the tensor {name} twice")
        self._all |= new
        self.file_keys |= {name: name for name in new}

    def left(self) -> list[str]:
        """The names that have not been taken."""
        return [name for name in self._all if name not in self._taken]


def first_weights(names: Collection[str]) -> str | None:
    """Pick the weight file, or the index of shards, from the names in a checkpoint's folder.

    Older GPTQ and AWQ tools give their one safetensors file any name. Beside their config it wins over a pickle. In any
    other folder it may be unrelated, and transformers would read the pickle.
    """
    others = [name for name in names if name.endswith(".safetensors") and "/" not in name]
    lone = others if len(others) == 1 else []
    rest = (*_PICKLES, *lone) if QUANTIZER_CONFIGS.keys().isdisjoint(names) else (*lone, *_PICKLES)
    return next((name for name in (*_SAFETENSORS, *rest, HQQ_WEIGHTS) if name in names), None)


def shard_names(name: str, index: Mapping[str, Any]) -> list[str]:
    """The files that an index lists. `name` is the index's own, for the error."""
    if not isinstance(places := index.get("weight_map"), dict):
        raise QCompileError(f"{name} has no weight_map")
    return sorted(set(map(str, places.values())))


def _files(folder: Path, first: str | None) -> list[Path]:
    if (first := first or first_weights([path.name for path in folder.iterdir() if path.is_file()])) is None:
        raise QCompileError(f"it has neither model.safetensors nor {_INDEX}")
    shards = shard_names(first, read_json(folder / first)) if first.endswith(".json") else [first]
    for shard in shards:
        if "/" in shard or "\\" in shard or not (folder / shard).is_file():
            raise QCompileError(f"{first} names {shard!r:.200}, which is not a file in the folder")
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
