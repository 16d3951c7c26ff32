"""Teach transformers' auto classes the artifact, as soon as they are imported and without importing them.

An artifact's config.json has a model type of its own. So without qcompile, transformers refuses the folder, and never
builds the source's class with random weights.
"""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from qcompile.errors import QCompileError
from qcompile.formats import MODEL_TYPE


def _register_config(module: ModuleType) -> None:
    config = type("QCompileConfig", (module.PreTrainedConfig,), {"model_type": MODEL_TYPE, "__module__": __name__})
    globals()[config.__name__] = config  # where pickle looks for it
    module.AutoConfig.register(MODEL_TYPE, config, exist_ok=True)


def _register_model(module: ModuleType) -> None:
    config = sys.modules[_CONFIGS].CONFIG_MAPPING[MODEL_TYPE]
    module.AutoModelForCausalLM.register(config, _Opener, exist_ok=True)
    module.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[MODEL_TYPE] = "CompiledModel"  # which pipelines and lm-eval consult


class _Opener:
    """WeightUses for `CompiledModel`, whose import is slow."""

    @staticmethod
    def from_pretrained(source: Any, **arguments: Any) -> Any:
        return importlib.import_module("qcompile.integrations.auto_loading").from_pretrained(source, **arguments)

    @staticmethod
    def _from_config(config: Any, **arguments: Any) -> None:
        raise QCompileError("An artifact's config describes no model by itself. Use from_pretrained on its folder.")


_CONFIGS = "transformers.models.auto.configuration_auto"
_REGISTRATIONS = {_CONFIGS: _register_config, "transformers.models.auto.modeling_auto": _register_model}


class _AfterImport:
    """An import finder that leaves the finding to the others, and calls `then` once the module has run."""

    def __init__(self, name: str, then: Callable[[ModuleType], None]) -> None:
        self._name, self._then, self._is_finding = name, then, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        run = spec.loader.exec_module

        def run_and_register(module: ModuleType) -> None:
            run(module)
            self._then(module)

        spec.loader.exec_module = run_and_register
        return spec


def register() -> None:
    for name, registration in _REGISTRATIONS.items():
        if name in sys.modules:
            registration(sys.modules[name])
        else:
            sys.meta_path.insert(0, _AfterImport(name, registration))
