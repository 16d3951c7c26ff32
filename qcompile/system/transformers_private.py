"""Every private or undocumented name of transformers that qcompile uses, since any release may move one.

`tests/test_private_names.py` checks that each still exists, and that no other module uses one. transformers is slow to
import, so it loads only when a function here needs it.
"""

import copy
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, ModuleType
from typing import Any

GROUPED_MM_FALLBACK = "transformers.grouped_mm_fallback.default"  # the op that experts use where torch's cannot run
# The functions that run a scan over a whole sequence. Each model's file has its own copy.
MAMBA_SCAN, MAMBA2_SCAN = "mamba_selective_scan", "mamba2_chunk_scan"
DELTA_RULES = ("torch_chunk_gated_delta_rule", "chunk_kimi_delta_attention")


def torch_version(function: object) -> Callable[..., Any] | None:
    """The plain torch code of a function that calls a package's fused kernel where that is installed, or `None`."""
    from torch import nn  # `import qcompile` runs this module, and must not wait for torch

    if issubclass(type(function), nn.Module):  # as the `kernels` package wraps it
        function = _closed_over(getattr(type(function), "forward", None), "func")
    return _closed_over(function, "torch_function")


def _closed_over(function: Any, name: str) -> Any:
    if type(function) is not FunctionType or name not in (names := function.__code__.co_freevars):
        return None
    return (function.__closure__ or ())[names.index(name)].cell_contents


def register_model_type(
    model_type: str, make_config: Callable[[type], type], make_loader: Callable[[Any], type], causal: str, speech: str
) -> None:
    """Register a model type with `AutoConfig` and every `AutoModel...`, once something else imports each of them.

    `make_config` is given the base class of configs, and `make_loader` an auto class. `causal` and `speech` are the
    names by which lm-eval will know a causal model's class, and the speech pipeline an encoder-decoder's.
    """
    import wrapt

    configs = "transformers.models.auto.configuration_auto"

    @wrapt.when_imported(configs)
    def register_config(module: ModuleType) -> None:
        module.AutoConfig.register(model_type, make_config(module.PreTrainedConfig), exist_ok=True)

    @wrapt.when_imported("transformers.models.auto.modeling_auto")
    def register_model(module: ModuleType) -> None:
        config = sys.modules[configs].CONFIG_MAPPING[model_type]
        for auto_class in (x for name, x in vars(module).items() if name.startswith("AutoModel")):
            auto_class.register(config, make_loader(auto_class), exist_ok=True)
        module.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type] = causal
        # For a model type that is not listed here, `transformers serve` builds the class that the config names.
        module.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES[model_type] = causal
        module.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES[model_type] = speech


def classes_opened_by(auto_class: Any, config: Any) -> tuple[type, ...]:
    """The classes that an auto class may build from a config. There are none if it does not serve that model type."""
    found = auto_class._model_mapping.get(type(config), ())
    return tuple(found) if isinstance(found, tuple | list) else (found,)


def chooses_experts(config: object) -> bool:
    """Whether a config selects one of the equivalent implementations of a mixture of experts."""
    return hasattr(config, "_experts_implementation")


def set_experts_implementation(config: Any, name: str | None) -> str | None:
    """Select "eager", "batched_mm" or the like, with no check that the model supports it. Returns the previous one."""
    previous, config._experts_implementation = config._experts_implementation, name
    return previous


def attention_of(model: object) -> str | None:
    """The implementation of attention that a model's config selects, such as "sdpa"."""
    return getattr(getattr(model, "config", None), "_attn_implementation", None)


def from_config(cls: Any, config: Any, **settings: Any) -> Any:
    """Build a `cls`. Naming its attention also resets its experts to their default implementation."""
    if "attn_implementation" in settings:
        config._attn_implementation, config._experts_implementation = settings["attn_implementation"], None
    return cls._from_config(config, **settings)


def forget_adapters(model: Any) -> None:
    """Clear what marks a model, or one within it, as having PEFT's layers."""
    for module in (x for x in model.modules() if not type(x).__module__.startswith("peft.")):
        vars(module).pop("_hf_peft_config_loaded", None)
        vars(module).pop("peft_config", None)


def before_each_search(model: Any, prepare: Callable[[Any, Any], Any]) -> None:
    """Make `model.generate` call `prepare` just before it decodes, with its final config and its logits processors.

    `prepare` gives the processors to use.
    """
    get_processors = model._get_logits_processor

    def prepared(generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        return prepare(generation_config, get_processors(generation_config, *args, **kwargs))

    model._get_logits_processor = prepared


def ignored_on_load(model: Any) -> Iterable[str]:
    """Regular expressions for the checkpoint's tensors that the model's class knows of and does not use."""
    return model._keys_to_ignore_on_load_unexpected or ()


class Conversions:
    """How `from_pretrained` renames and joins a checkpoint's tensors, and `save_pretrained` undoes that."""

    def __init__(self, model: Any) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange, WeightConverter, WeightRenaming

        rules = get_model_conversion_mapping(model, add_legacy=False)
        # A prefix that the whole model drops is that of a larger one, so it is not put back.
        undone = [x.reverse_transform() for x in rules[::-1] if not isinstance(x, PrefixChange) or x.scope_prefix]
        self._model = model
        self._renamings = [[x for x in each if isinstance(x, WeightRenaming)] for each in (rules, undone)]
        self._converters = [[x for x in each if isinstance(x, WeightConverter)] for each in (rules, undone)]

    def renamed(self, key: str, *, reverse: bool = False) -> str:
        for renaming in self._renamings[reverse]:
            key = renaming.rename_source_key(key)[0]
        return key

    def _match(self, key: str, reverse: bool) -> tuple[Any, str, str] | None:
        """The converter of a key, the name of its first result, and the pattern that matched."""
        matches = ((converter, *converter.rename_source_key(key)) for converter in self._converters[reverse])
        return next((match for match in matches if match[2] is not None), None)

    def pieces_of(self, name: str) -> list[str]:
        """The names of the matrices that make each expert's in the parameter `name`, with "*" for its number."""
        from transformers.core_model_loading import Chunk, SplitModulelist

        converter, first, _ = self._match(name, reverse=True) or (None, "", "")
        steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations] if converter else []
        if converter is None or steps not in ([(SplitModulelist, 0)], [(Chunk, 1), (SplitModulelist, 0)]):
            return []
        return [first.replace(converter.target_patterns[0], x) for x in converter.target_patterns]

    def groups(self, keys: Iterable[str], *, reverse: bool = False) -> list[list[str]]:
        """Those of the `keys` whose tensors are converted, grouped with the others that they are converted with."""
        from transformers.core_model_loading import dot_natural_key

        found: dict[str, list[str]] = {}
        for key in keys:
            if match := self._match(key, reverse):
                found.setdefault(match[1], []).append(key)
        return [sorted(group, key=dot_natural_key) for group in found.values()]

    def converted(self, group: Mapping[str, Any], *, reverse: bool = False) -> dict[str, Any]:
        """Convert the tensors of one of the `groups`. They may be on the meta device."""
        matches = {key: match for key in group if (match := self._match(key, reverse))}
        converter, first, _ = next(iter(matches.values()))
        converter = copy.deepcopy(converter)  # which collects the tensors
        for key, (_, _, pattern) in matches.items():
            converter.add_tensor(first, key, pattern, group[key])
        results = converter.convert(first, model=self._model, config=self._model.config)
        return {name: x[0] if isinstance(x, list) else x for name, x in results.items()}


def loaded_names(model: Any, keys: Iterable[str], state: Mapping[str, Any]) -> dict[str, str]:
    """The name under which `from_pretrained` looks for each of a checkpoint's `keys` in the model's `state`."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(model)
    steps = [[x for x in conversions if isinstance(x, kind)] for kind in (WeightRenaming, WeightConverter)]
    return {key: rename_source_key(key, *steps, model.base_model_prefix, state)[0] for key in keys}


def becomes_linears(experts: type) -> bool:
    """Whether transformers gives a class of experts a linear for each matrix when it loads compressed-tensors."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    return experts.__name__ in MODULES_TO_PATCH_FOR_QUANTIZATION


def awq_scaled_activation(model_type: str) -> dict[str, str] | None:
    """Where transformers' AWQ reader divides an activation's output by scales: at "act", after "layer_before_act"."""
    from transformers.integrations.awq import AWQ_SCALES_MAPPINGS

    return AWQ_SCALES_MAPPINGS.get(model_type)


def is_plain_tokenizer(tokenizer: Any) -> bool:
    """Whether its class leaves all text to the Rust tokenizer, and all chats to the template."""
    from transformers import PreTrainedTokenizerFast

    names = (
        *("__call__", "__len__", "_encode_plus", "tokenize", "decode", "_decode", "convert_tokens_to_ids"),
        *("convert_ids_to_tokens", "_convert_token_to_id_with_added_voc", "apply_chat_template", "get_chat_template"),
    )
    return all(getattr(type(tokenizer), name, None) is getattr(PreTrainedTokenizerFast, name) for name in names)


def with_backend(tokenizer: Any, backend: Any) -> Any:
    """A shallow copy of a tokenizer that runs on another Rust tokenizer."""
    tokenizer = copy.copy(tokenizer)
    tokenizer._tokenizer = backend
    return tokenizer


def run_command() -> None:
    """Run the `transformers` command on this process's arguments."""
    from transformers.cli.transformers import app

    app()
