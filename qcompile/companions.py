"""The files that travel with a transformers model: its config, generation config and tokenizer."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Self

from qcompile.errors import QCompileError, first_line

_TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_FILES = (
    *(_TOKENIZER_CONFIG, "tokenizer.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.json", "chat_template.jinja"),
    "additional_chat_templates/*.jinja",
)


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _TOKENIZER_FILES)


def tokenizer_files(folder: Path) -> dict[str, bytes]:
    paths = [path for pattern in _TOKENIZER_FILES for path in sorted(folder.glob(pattern)) if path.is_file()]
    with _reading("tokenizer"):
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@dataclass(frozen=True)
class Companions:
    """File contents by relative path, as transformers writes them. They outlive the folder that they came from."""

    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    source: str | None = None  # the hub id or the folder of the float model

    @classmethod
    def of(cls, model: object, tokenizer: Any = None) -> Self:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            if hasattr(tokenizer, "save_pretrained"):
                tokenizer.save_pretrained(folder)
            for attribute in ("config", "generation_config"):
                if hasattr(config := getattr(model, attribute, None), "to_json_file"):
                    config.to_json_file(folder / f"{attribute}.json")  # type: ignore[union-attr]
            paths = sorted(path for path in folder.rglob("*") if path.is_file())
            files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        source = str(getattr(model, "name_or_path", None) or "")
        return cls(files, os.path.abspath(source) if os.path.isdir(source) else source or None)

    def json(self, filename: str) -> dict[str, Any]:
        """A JSON file's content, which is empty if there is no such file."""
        with _reading(filename):
            return dict(json.loads(self.files.get(filename, b"{}"), object_hook=_non_finite).items())

    def updated(self, files: Mapping[str, bytes]) -> Self:
        return replace(self, files={**self.files, **files})

    def write(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    def config(self) -> Any:
        """The model's transformers config, or `None`."""
        if "config.json" not in self.files:
            return None
        from transformers import CONFIG_MAPPING, PreTrainedConfig

        data = self.json("config.json")
        with _reading("config.json"):
            known = data.get("model_type") in CONFIG_MAPPING
            return (CONFIG_MAPPING[data["model_type"]] if known else PreTrainedConfig).from_dict(data)

    def tokenizer(self) -> Any:
        """The model's tokenizer, or `None`. It is built from these files alone, and runs no code of theirs."""
        if _TOKENIZER_CONFIG not in self.files:
            return None
        from transformers import AutoTokenizer

        # transformers would open the paths in these settings, wherever they lead.
        settings = {key: x for key, x in self.json(_TOKENIZER_CONFIG).items() if not key.endswith(("_file", "_files"))}
        with tempfile.TemporaryDirectory() as folder, _reading("tokenizer"):
            self.updated({_TOKENIZER_CONFIG: json.dumps(settings).encode()}).write(Path(folder))
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True)


def _non_finite(fields: dict[str, Any]) -> Any:
    """transformers writes an infinity as `{"__float__": "Infinity"}`."""
    return float(fields["__float__"]) if fields.keys() == {"__float__"} else fields


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # tokenizers raises the base class itself
        cause = first_line(error)
        raise QCompileError(f"The model's {what} cannot be read: {cause:.300}. Quantize the model again.") from error
