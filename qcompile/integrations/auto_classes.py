"""Register the artifact with transformers' auto classes and diffusers' pipelines, without importing either.

An artifact's config.json has a model type of its own. So without qcompile, transformers refuses the folder, and never
builds the source's class with random weights.
"""

import importlib
from typing import Any

from qcompile.errors import QCompileError
from qcompile.formats import MODEL_TYPE
from qcompile.system.diffusers_private import register_component
from qcompile.system.transformers_private import register_model_type

_CLASS = "CompiledModel"


def register() -> None:
    register_model_type(MODEL_TYPE, _config_class, _loader_class, _CLASS, "CompiledSpeechModel")
    register_component("qcompile", _CLASS, _Loader.from_pretrained)


def _config_class(base: type) -> type:
    config = type("QCompileConfig", (base,), {"model_type": MODEL_TYPE, "__module__": __name__})
    globals()[config.__name__] = config  # where pickle looks for it
    return config


def _loader_class(auto_class: Any) -> type:
    """Pipelines compare the name of a model's class with the names of the classes that are registered."""
    return type(_CLASS, (_Loader,), {"auto_class": auto_class, "__module__": __name__})


class _Loader:
    """What is registered in place of `CompiledModel`, which is slow to import."""

    auto_class: Any = None

    @classmethod
    def from_pretrained(cls, source: Any, **arguments: Any) -> Any:
        loading = importlib.import_module("qcompile.integrations.auto_loading")
        return loading.from_pretrained(source, cls.auto_class, **arguments)

    @staticmethod
    def _from_config(config: Any, **arguments: Any) -> None:
        raise QCompileError("An artifact's config describes no model by itself. Use from_pretrained on its folder.")
