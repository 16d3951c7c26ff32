"""Read and write the adapters that a model had loaded: `adapters.json`, and a shard for each."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from qcompile.formats.artifact.records import Malformed, Record, shown
from qcompile.formats.artifact.shards import Shard, cpu_copy, save_shard
from qcompile.ir.adapter import Adapter, Adapters, LowRank, Replacement, Update

ADAPTERS = "adapters.json"


class AdaptersRecord(Record):
    files: dict[str, str]  # by the adapter's name
    active: tuple[str, ...] = ()
    disabled: bool = False


def write_adapters(adapters: Adapters, folder: Path) -> AdaptersRecord:
    files = {name: f"adapter-{number:05}.safetensors" for number, name in enumerate(adapters.loaded, 1)}
    for name, adapter in adapters.loaded.items():
        parts = (
            (f"{layer}:{part}", x) for layer, update in adapter.updates.items() for part, x in vars(update).items()
        )
        save_shard({key: cpu_copy(x, torch.float32) for key, x in parts if x is not None}, folder / files[name])
    return AdaptersRecord(files, adapters.active, not adapters.is_enabled)


def read_adapters(record: AdaptersRecord, shards: Mapping[str, Shard]) -> Adapters:
    for file in (file for file in record.files.values() if file not in shards):
        raise Malformed(f"{shown(file)} is not one of the artifact's shards")
    for name in (name for name in record.active if name not in record.files):
        raise Malformed(f"there is no adapter {shown(name)}")
    return Adapters(
        {name: _adapter(shards[file]) for name, file in record.files.items()}, record.active, not record.disabled
    )


def _adapter(shard: Shard) -> Adapter:
    layers: dict[str, dict[str, Tensor]] = {}
    for key, constant in shard.constants():
        layer, _, part = key.rpartition(":")
        layers.setdefault(layer, {})[part] = constant.float()
    return Adapter({layer: _update(layer, parts) for layer, parts in layers.items()})


def _update(layer: str, parts: Mapping[str, Tensor]) -> Update:
    axes = {part: x.ndim for part, x in parts.items()}
    if axes in ({"weight": 2}, {"weight": 2, "bias": 1}):
        return Replacement(**parts)
    if (
        axes == {"down": 2, "up": 2, "offset": 1}
        and len(parts["down"]) == parts["up"].shape[1] == len(parts["offset"]) > 0
    ):
        return LowRank(**parts)
    raise Malformed(f"an adapter's tensors for {shown(layer)} do not belong together")
