"""`Assets`: everything that is saved with a model besides its graph, such as its config and tokenizer."""

import json
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from qcompile.errors import QCompileError, first_line, warn
from qcompile.ir.adapter import Adapters
from qcompile.ir.program import Constant
from qcompile.report import Skip
from qcompile.system import diffusers_private
from qcompile.system.libraries import is_diffusers_model

CARD = "README.md"
TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
FROM_GGUF = "from_gguf"  # in the config of a tokenizer that was made from a GGUF file's metadata
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
_TOKENIZER_FILES = (
    *(TOKENIZER_CONFIG, TOKENIZER, "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.json", "chat_template.jinja"),
    *("additional_chat_templates/*.jinja", "spiece.model", "sentencepiece.bpe.model", *PROCESSOR_FILES),
)
MODULES, SENTENCE_SETTINGS = "modules.json", "config_sentence_transformers.json"
MODULE_FOLDER = "[1-9]*_*/"  # of one of sentence-transformers' modules, such as its pooling
SENTENCE_FILES = (
    *(MODULES, SENTENCE_SETTINGS, "sentence_*_config.json"),
    *(f"{MODULE_FOLDER}config.json", f"{MODULE_FOLDER}model.safetensors"),
)
LABELS = ("id2label", "label2id", "problem_type")  # the settings of a config that only pipelines read
_LOAD_ARGUMENTS = ("is_local", "local_files_only", "name_or_path")  # transformers saves these as if they were settings
_MAX_JSON_BYTES = 2**27


def is_tokenizer_file(name: str) -> bool:
    """Whether the file belongs to a tokenizer or to a processor."""
    return any(fnmatchcase(name, pattern) for pattern in _TOKENIZER_FILES)


def is_loose_file(name: str) -> bool:
    """Whether a tokenizer, a processor or sentence-transformers writes the file, beside a model's `save_pretrained`."""
    return is_tokenizer_file(name) or any(fnmatchcase(name, pattern) for pattern in SENTENCE_FILES)


def read_within(folder: Path, name: str) -> bytes:
    """Read a file of the folder. Refuse most links: one could lead to any file, which an export would then publish."""
    target = (folder / name).resolve()
    is_shared = is_tokenizer_file(name) and target.name == name
    if not (target == folder.resolve() / name or is_shared or target.match("models--*/blobs/*")):
        raise QCompileError(f"{name} is a link, and not one into the hub's cache or to a tokenizer's file of that name")
    return target.read_bytes()


def tokenizer_files(folder: Path) -> dict[str, bytes]:
    return _matching_files(folder, _TOKENIZER_FILES, "tokenizer")


def sentence_files(folder: Path) -> dict[str, bytes]:
    return _matching_files(folder, SENTENCE_FILES, "modules for sentence-transformers")


def _matching_files(folder: Path, patterns: tuple[str, ...], what: str) -> dict[str, bytes]:
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]
    with _reading(what):
        return {name: read_within(folder, name) for name in (path.relative_to(folder).as_posix() for path in paths)}


@dataclass(frozen=True)
class Assets:
    """A model's files, by relative path, and its unused tensors. The files are held in memory."""

    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    source: str | None = None  # the hub id or the folder of the float model
    tensors: Mapping[str, Constant] = field(default_factory=dict, repr=False)  # carried over, and never run
    left_out: tuple[Skip, ...] = ()  # what the source had that is not kept, for the report
    model_class: str | None = None  # the name of the class that was compiled, which the config may not have
    adapters: Adapters = field(default_factory=Adapters, repr=False)  # that were loaded on the quantized model
    commit: str | None = None  # of `source`, if that is a hub id
    checkpoint: str | None = None  # `id@commit` or `id@commit:tag`, if the codes are another tool's from the hub
    checksum: str | None = None  # of the manifest, if they were just read from an artifact
    tokenizer_state: bytes | None = field(default=None, repr=False)  # which that held for quick_tokenizer.py

    @classmethod
    def of(cls, model: object, tokenizer: Any = None) -> Self:
        """Collect the files that the model's configs and the tokenizer save. `tokenizer` may be a processor."""
        files = saved_files(tokenizer) if hasattr(tokenizer, "save_pretrained") else {}
        for attribute in ("config", "generation_config"):
            if to_json := getattr(getattr(model, attribute, None), "to_json_string", None):
                files[f"{attribute}.json"] = to_json().encode()
        if is_diffusers_model(model):
            files["config.json"] = json.dumps(diffusers_private.saved_config(model), default=_as_json).encode()
        source = str(getattr(model, "name_or_path", None) or "")
        source = os.path.abspath(source) if os.path.isdir(source) else source
        return cls(files, source or None, model_class=type(model).__name__)

    def json(self, filename: str) -> dict[str, Any]:
        """A JSON file's content, which is empty if there is no such file."""
        with _reading(filename):
            return parse_json(self.files.get(filename, b"{}"), object_hook=_non_finite)

    @property
    def origin(self) -> dict[str, Any]:
        """The fields that say where the model came from, which a manifest records."""
        return {"source": self.source, "commit": self.commit, "checkpoint": self.checkpoint}

    @property
    def tensor_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def updated(self, files: Mapping[str, bytes]) -> Self:
        return replace(self, files={**self.files, **files})

    def with_labels_of(self, config: Any) -> Self:
        """Take over any change to the names of a classifier's labels. `config` began as these assets' own."""
        own = self.config()
        changes = {name: x for name in LABELS if (x := getattr(config, name, None)) != getattr(own, name, None)}
        if not changes:
            return self
        if config.num_labels != own.num_labels:
            raise QCompileError(f"The compiled model has {own.num_labels} labels, not {config.num_labels}.")
        return self.updated({"config.json": json_bytes(parse_json(self.files["config.json"]) | changes)})

    def with_skips(self, *left_out: Skip) -> Self:
        """Note more things that were left out, for the report."""
        return replace(self, left_out=self.left_out + left_out)

    def write(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def config(self) -> Any:
        """The model's config, as transformers or diffusers has it, or `None`."""
        if "config.json" not in self.files:
            return None
        data = self.json("config.json")
        with _reading("config.json"):
            if diffusers_private.CLASS_KEY in data and "model_type" not in data:
                return diffusers_private.config_from(data)
            from transformers import CONFIG_MAPPING, PreTrainedConfig

            known = data.get("model_type") in CONFIG_MAPPING
            return (CONFIG_MAPPING[data["model_type"]] if known else PreTrainedConfig).from_dict(data)

    def tokenizer(self) -> Any:
        """The model's tokenizer, or `None`. It is built from these files alone, and runs no code of theirs."""
        if TOKENIZER_CONFIG not in self.files and TOKENIZER not in self.files:
            return None
        from transformers import AutoTokenizer, PreTrainedTokenizerFast

        if self.json(TOKENIZER_CONFIG).get(FROM_GGUF):  # given the model's type, transformers may swap in other steps
            own = Assets({name: x for name, x in self.files.items() if is_tokenizer_file(name)})
            return own.loaded(PreTrainedTokenizerFast, "tokenizer")
        return self.loaded(AutoTokenizer, "tokenizer")

    def foreign_tokens(self) -> list[list[int]]:
        """The ids of two kinds of token that plain English lacks: added ones, as for chats, and those not in ASCII."""
        try:
            tokenizer = self.tokenizer()
        except QCompileError as error:
            warn(f"The rows of other scripts' tokens get no more bits than other rare ones. {error}")
            return []
        if tokenizer is None:
            return []
        texts = tokenizer.batch_decode([[index] for index in range(len(tokenizer))])
        return [sorted(tokenizer.get_added_vocab().values()), [i for i, text in enumerate(texts) if not text.isascii()]]

    def processor(self) -> Any:
        """The model's processor for pictures or sound, or `None`. Like the tokenizer, it runs no code of the files."""
        if self.files.keys().isdisjoint(PROCESSOR_FILES):
            return None
        from transformers import AutoProcessor

        return self.loaded(AutoProcessor, "processor")

    def loaded(self, auto_class: Any, what: str) -> Any:
        """Open these files with one of transformers' auto classes. Errors call the result `what`."""
        files = {name: x for name, x in self.files.items() if not name.endswith(".py")}
        for name in files.keys() & {TOKENIZER_CONFIG, *PROCESSOR_FILES}:
            files[name] = json.dumps(_without_paths(self.json(name))).encode()
        with tempfile.TemporaryDirectory() as folder, _reading(what):
            Assets(files).write(Path(folder))
            return auto_class.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def _without_paths(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings that name files, since transformers would open those paths wherever they lead."""
    kept = {key: x for key, x in settings.items() if not key.endswith(("_file", "_files"))}
    return {key: _without_paths(x) if isinstance(x, dict) else x for key, x in kept.items()}


def saved_files(tool: Any) -> dict[str, bytes]:
    """The files that a tokenizer or processor saves, without any truncation or padding left on by its last call."""
    from tokenizers import Tokenizer

    with tempfile.TemporaryDirectory() as name:
        tool.save_pretrained(folder := Path(name))
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
    for name in (name for name in files if Path(name).name == TOKENIZER):
        core = Tokenizer.from_buffer(files[name])
        if core.truncation or core.padding:
            core.no_truncation()
            core.no_padding()
            files[name] = core.to_str(pretty=True).encode()
    if TOKENIZER_CONFIG in files:
        settings = json.loads(files[TOKENIZER_CONFIG])
        files[TOKENIZER_CONFIG] = json_bytes({key: x for key, x in settings.items() if key not in _LOAD_ARGUMENTS})
    return files


def parse_json(content: bytes, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> dict[str, Any]:
    if not isinstance(data := json.loads(content, object_hook=object_hook), dict):
        raise ValueError("it holds no JSON object")
    return data


def read_json(path: Path) -> dict[str, Any]:
    try:
        if not path.is_file() or path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError("it is missing, or too large")
        return parse_json(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise QCompileError(f"{path.name} cannot be read: {error!s:.200}") from error


def json_bytes(content: Mapping[str, Any]) -> bytes:
    return (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode()


def _as_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _non_finite(fields: dict[str, Any]) -> Any:
    """Decode `{"__float__": "Infinity"}` and the like, which is how transformers writes a float that is not finite."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tokenizers raises the base class itself
        cause = first_line(error)
        raise QCompileError(f"The model's {what} cannot be read: {cause:.300}. Quantize the model again.") from error
