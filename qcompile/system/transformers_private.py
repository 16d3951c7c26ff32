"""Every private or undocumented name of transformers that qcompile uses, since any release may move one.

`tests/test_private_names.py` checks that each still exists, and that no other module uses one. transformers is slow to
import, so it loads only when a function here needs it.
"""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

GROUPED_MM_FALLBACK = "transformers.grouped_mm_fallback.default"  # the op that experts use where torch's cannot run


def register_causal_model(model_type: str, make_config: Callable[[type], type], loader: type, name: str) -> None:
    """Register a model type with `AutoConfig` and `AutoModelForCausalLM`, once something else imports each of them.

    `make_config` is given the base class of configs. `name` is the class that pipelines and lm-eval will expect.
    """
    configs = "transformers.models.auto.configuration_auto"

    @wrapt.when_imported(configs)
    def register_config(module: ModuleType) -> None:
        module.AutoConfig.register(model_type, make_config(module.PreTrainedConfig), exist_ok=True)

    @wrapt.when_imported("transformers.models.auto.modeling_auto")
    def register_model(module: ModuleType) -> None:
        module.AutoModelForCausalLM.register(sys.modules[configs].CONFIG_MAPPING[model_type], loader, exist_ok=True)
        module.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type] = name


def chooses_experts(config: object) -> bool:
    """Whether a config selects one of the equivalent implementations of a mixture of experts."""
    return hasattr(config, "_experts_implementation")


def set_experts_implementation(config: Any, name: str | None) -> str | None:
    """Select "eager", "batched_mm" or the like, with no check that the model supports it. Returns the previous one."""
    previous, config._experts_implementation = config._experts_implementation, name
    return previous
