"""What transformers' pipelines and lm-eval ask of a model, besides `forward` and `generate`."""

import copy
import os
import shutil
import tempfile
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from qcompile.errors import QCompileError
from qcompile.formats import artifact
from qcompile.formats.assets import Assets, is_tokenizer_file
from qcompile.ir.signature import Signature


class TransformersModel:
    assets: Assets
    _signature: Signature

    main_input_name = "input_ids"
    input_modalities = output_modalities = "text"

    @property
    def name_or_path(self) -> str:
        return self.assets.source or ""

    @cached_property
    def generation_config(self) -> Any:
        """The defaults of `generate`, which sees any change to them."""
        from transformers import GenerationConfig

        return GenerationConfig.from_dict(self.assets.json("generation_config.json"))

    def _generation_defaults(self) -> dict[str, Any]:
        if "generation_config" in vars(self):
            return self.generation_config.to_diff_dict()
        return self.assets.json("generation_config.json")  # which does not wait for transformers to be imported

    def _prepare_generation_config(self, generation_config: Any = None, **changes: Any) -> tuple[Any, dict[str, Any]]:
        """Older pipelines call this: a config with the model's defaults and `changes`, and the changes left over."""
        config = copy.deepcopy(generation_config or self.generation_config)
        config.update(
            **{key: x for key, x in self._generation_defaults().items() if getattr(config, key, None) is None}
        )
        return config, config.update(**changes)

    def can_generate(self) -> bool:
        return self._signature.language_model is not None

    def tie_weights(self) -> None:
        """Weights that were tied are one weight here, so there is nothing to do."""

    def _current_assets(self) -> Assets:
        if "generation_config" not in vars(self):
            return self.assets
        return self.assets.updated({"generation_config.json": self.generation_config.to_json_string().encode()})

    def _save(self, folder: str | os.PathLike[str], assets: Assets) -> None:
        raise NotImplementedError

    def save_pretrained(self, save_directory: str | os.PathLike[str], **settings: Any) -> None:
        """`save`, with the tokenizer's files outside the checksums: `tokenizer.save_pretrained` may replace them."""
        if unknown := settings.keys() - {"safe_serialization"}:
            raise QCompileError(f"save_pretrained does not support the argument {min(unknown)!r}. Leave it out.")
        folder, assets = Path(os.path.expanduser(save_directory)), self._current_assets()
        loose = {name: content for name, content in assets.files.items() if is_tokenizer_file(name)}
        listed = replace(assets, files={name: x for name, x in assets.files.items() if name not in loose})
        present = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        if present and not artifact.is_artifact(folder) and all(map(is_tokenizer_file, present)):
            with tempfile.TemporaryDirectory(prefix=".qcompile-", dir=folder) as staging:  # the tokenizer came first
                self._save(staging, listed)
                for file in sorted(Path(staging).iterdir(), key=lambda file: file.name == artifact.MANIFEST):
                    shutil.move(file, folder)
        else:
            self._save(folder, listed)
            Assets(loose).write(folder)
