"""Register the artifact with transformers' auto classes, without importing transformers.

An artifact's config.json has a model type of its own. So without qcompile, transformers refuses the folder, and never
builds the source's class with random weights.
"""

import importlib
from typing import Any

from qcompile.errors import QCompileError
from qcompile.formats import MODEL_TYPE
from qcompile.system.transformers_private import register_causal_model


def register() -> None:
    register_causal_model(MODEL_TYPE, _config_class, _LazyModelClass, "CompiledModel")


def _config_class(base: type) -> type:
    config = type("QCompileConfig", (base,), {"model_type": MODEL_TYPE, "__module__": __name__})
    globals()[config.__name__] = config  # where pickle looks for it
    return config


class _LazyModelClass:
    """What is registered in place of `CompiledModel`, which is slow to import."""

    @staticmethod
    def from_pretrained(source: Any, **arguments: Any) -> Any:
        return importlib.import_module("qcompile.integrations.auto_loading").from_pretrained(source, **arguments)

    @staticmethod
    def _from_config(config: Any, **arguments: Any) -> None:
        raise QCompileError("An artifact's config describes no model by itself. Use from_pretrained on its folder.")
