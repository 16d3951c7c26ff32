"""The files that travel with a transformers model: its config, generation config and tokenizer."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self


@dataclass(frozen=True)
class Companions:
    """File contents by relative path, as transformers writes them. They outlive the folder that they came from."""

    files: Mapping[str, bytes] = field(default_factory=dict)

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
            return cls({path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})

    def json(self, filename: str) -> dict[str, Any]:
        """A JSON file's content, which is empty if there is no such file."""
        return json.loads(self.files.get(filename, b"{}"))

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
        known = data.get("model_type") in CONFIG_MAPPING
        return (CONFIG_MAPPING[data["model_type"]] if known else PreTrainedConfig).from_dict(data)

    def tokenizer(self) -> Any:
        """The model's tokenizer, or `None`."""
        if "tokenizer_config.json" not in self.files:
            return None
        from transformers import AutoTokenizer

        with self._folder() as folder:
            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)

    @contextmanager
    def _folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory() as name:
            self.write(Path(name))
            yield Path(name)
