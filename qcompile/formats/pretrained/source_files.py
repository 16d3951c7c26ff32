"""Choose which files beside a checkpoint's weights to keep, and give a reason for each one that is left out."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from qcompile.errors import with_hub_hint
from qcompile.formats.artifact import OWN_NAMES
from qcompile.formats.artifact.manifest import MAX_FILE_BYTES, check_names
from qcompile.formats.artifact.records import Malformed
from qcompile.formats.assets import MODULE_FOLDER, SENTENCE_FILES, Assets, is_tokenizer_file, parse_json, read_within
from qcompile.formats.pretrained.source import Source
from qcompile.formats.pretrained.tensors import QUANTIZER_CONFIGS, first_weights, shard_names
from qcompile.report import Skip, some

_OTHER_WEIGHTS = (
    *("*.bin", "*.pt", "*.pth", "*.ckpt", "*.pkl", "*.h5", "*.msgpack", "*.ot", "*.gguf", "*.onnx", "*.onnx_data"),
    *("*.tflite", "*.mlmodel", "*.nemo"),
)
_MAX_FILES, _MAX_BYTES = 500, 3 * MAX_FILE_BYTES
# These are not copied: they are read into the model, and written again from it.
_SETTINGS = ("config.json", *QUANTIZER_CONFIGS)
# A model's folder may hold private work too, so only files that models are published with are kept. In lower case.
_PUBLISHED = (
    *("generation_config.json", "readme*", "licen[sc]e*", "notice*", "copying*", "*use_policy*", "*model_card*"),
    *("*.jinja", "*.tiktoken", "*.spm", "tokenizer.model*", "tekken.json", "vocab*.json", "vocab*.txt", "*_vocab.json"),
    *("bpe.codes", "normalizer.json", *SENTENCE_FILES),
    *(f"{kind}_*.py" for kind in ("modeling", "configuration", "tokenization", "*processing", "feature_extraction")),
)
_RESERVED = (*OWN_NAMES, "package.json", "model.pt2", "hf_quant_config.json", "adapter_config.json", "*.index.json")


def folder_files(folder: Path) -> Assets:
    """Read the files of a local folder that are kept."""
    sizes, left_out = dict[str, int](), defaultdict[str, list[str]](list)
    for parent, folders, names in os.walk(folder):
        depth = len(Path(parent).relative_to(folder).parts)
        for path in sorted(Path(parent, name) for name in (*folders, *names) if not name.startswith(".")):
            name = path.relative_to(folder).as_posix()
            if path.is_file():
                sizes[name] = path.stat().st_size
            elif depth or path.is_symlink() or not path.is_dir():
                left_out["only plain files at most one folder deep are kept"].append(name)
        folders[:] = [] if depth else [name for name in folders if not name.startswith(".")]
    return select_files(sizes, partial(read_within, folder), left_out)


def files_of(source: Source) -> Assets:
    """Read or download the files of a source that are kept. If the hub cannot be reached, take those in its cache."""
    if source.is_local:
        return folder_files(Path(source.name))
    from huggingface_hub import hf_hub_download

    sizes, error = source.listing()
    if error:
        found = folder_files(folder) if (folder := source.folder()) else Assets()
        why = f"it cannot be listed: {with_hub_hint(error):.200}"
        return found.with_skips(Skip(f"any files of {source.name} that are not on this machine", why))
    return select_files(sizes, lambda name: Path(hf_hub_download(source.name, name, **source.arguments)).read_bytes())


def select_files(
    sizes: Mapping[str, int], read: Callable[[str], bytes], left_out: dict[str, list[str]] | None = None
) -> Assets:
    """Read the files that are kept. `left_out` has names by reason, for the report."""
    files, room, left_out = dict[str, bytes](), _MAX_BYTES, defaultdict(list, left_out or {})
    parents = (name.removesuffix("config.json") for name in sizes if name.endswith("/config.json"))
    models = tuple(parent for parent in parents if not fnmatchcase(parent, MODULE_FOLDER))  # such as checkpoints
    if models:
        left_out["such a folder holds another model"] += models

    def priority(name: str) -> tuple[object, ...]:
        return not is_tokenizer_file(name), "/" in name, sizes[name], name

    names = sizes.keys() - {*_SETTINGS, *weight_files(sizes, read)}
    foreign = {name.rpartition("/")[0] for name in names if "/" in name and _matches(name, _OTHER_WEIGHTS)}
    foreign = {folder for folder in foreign if not fnmatchcase(f"{folder}/", MODULE_FOLDER)}  # such as original/
    for name in sorted((name for name in names if not name.startswith(models)), key=priority):
        if why := _reason_to_leave_out(name, sizes[name], list(files), room, foreign):
            left_out[why].append(name)
            continue
        try:
            files[name] = read(name)
            room -= len(files[name])
        except Exception as error:  # noqa: BLE001  (the hub client's kinds, and the file system's)
            left_out[f"reading failed: {with_hub_hint(error):.200}"].append(name)
    skips = (Skip(some("file", sorted(set(names)), 20), f"left out: {why}") for why, names in left_out.items())
    return Assets(dict(sorted(files.items()))).with_skips(*skips)


def weight_files(sizes: Mapping[str, int], read: Callable[[str], bytes]) -> list[str]:
    """The files that the model's tensors come from."""
    if (first := first_weights(sizes)) is None:
        return []
    if first.endswith(".json") and sizes[first] <= MAX_FILE_BYTES:
        with suppress(Exception):  # the report then names the shards with the other files
            return [first, *shard_names(first, parse_json(read(first)))]
    return [first]


def _reason_to_leave_out(name: str, size: int, kept: list[str], room: int, foreign: set[str]) -> str | None:
    is_weights = _matches(name, _OTHER_WEIGHTS) or (name.endswith(".safetensors") and "/" not in name)
    if is_weights or name.rpartition("/")[0] in foreign:
        return "pickles, other formats and further files of weights are not carried over"
    if "/" not in name and _matches(name.lower(), _RESERVED):
        return "under that name it would be read as a description of the quantized model"
    if not (is_tokenizer_file(name.rpartition("/")[2]) or _matches(name.lower(), _PUBLISHED)):
        return "only tokenizers, processors, cards, licences and models' code are copied, since others may be private"
    try:
        check_names([*kept, name])
    except Malformed:
        return "a kept file is at most one folder deep, and has a plain ASCII name of its own"
    if size > min(room, MAX_FILE_BYTES) or len(kept) == _MAX_FILES:
        return f"the limit is {_MAX_FILES} files, of {MAX_FILE_BYTES >> 20} MiB each and {_MAX_BYTES >> 20} in all"
    return None


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, x) and ("/" not in name or x.startswith("*") or "/" in x) for x in patterns)
