"""Make compiled models known to transformers, diffusers and sentence-transformers, without importing any of them.

An artifact's config.json has a model type of its own. So without qcompile, transformers refuses the folder, and never
builds the source's class with random weights.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

from qcompile.errors import QCompileError
from qcompile.formats import MODEL_TYPE
from qcompile.system.diffusers_private import register_component
from qcompile.system.transformers_private import register_model_type

_CLASS = "CompiledModel"
_LIBRARIES = ("transformers.", "diffusers.", "sentence_transformers.")


class _FirstUse:
    """A finder that finds nothing. It sets the hooks once a library begins to load, since wrapt is slow to import."""

    is_waiting = True

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if self.is_waiting and name.startswith(_LIBRARIES):
            self.is_waiting = False
            _set_hooks()


def register() -> None:
    if any(name.startswith(_LIBRARIES) for name in list(sys.modules)):
        _set_hooks()
    else:
        sys.meta_path.insert(0, _FirstUse())


def _set_hooks() -> None:
    import wrapt

    register_model_type(MODEL_TYPE, _config_class, _loader_class, _CLASS, "CompiledSpeechModel")
    register_component("qcompile", _CLASS, _Loader.from_pretrained, _is_compiled)
    wrapt.register_post_import_hook(_accept_auto_model, "sentence_transformers.base.modules.transformer")


def _is_compiled(model: object) -> bool:
    return any((cls.__module__, cls.__name__) == ("qcompile.model", _CLASS) for cls in type(model).__mro__)


def _accept_auto_model(module: ModuleType) -> None:
    """Make `st[0].auto_model = compiled` set `model`. The property would hide it, and the float model would run."""

    import wrapt

    def assign(original: Any, _: object, args: Any, kwargs: Any) -> None:
        name, value = args
        original("model" if name == "auto_model" and _is_compiled(value) else name, value)

    if isinstance(getattr(getattr(module, "Transformer", None), "auto_model", None), property):
        wrapt.wrap_function_wrapper(module.Transformer, "__setattr__", assign)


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
