"""Every private or undocumented name of diffusers that qcompile uses. None of this imports diffusers."""

import os
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

CLASS_KEY = "_class_name"  # in a model's config.json
PIPELINES = "diffusers.pipelines.pipeline_utils"
HOOKED = ("load_sub_model", "maybe_raise_or_warn", "_is_valid_type")  # functions of that module


def saved_config(model: Any) -> dict[str, Any]:
    """A model's config as `save_pretrained` writes it, without the keys that only diffusers' loader reads."""
    return {CLASS_KEY: type(model).__name__} | {key: x for key, x in model.config.items() if not key.startswith("_")}


def config_from(settings: Mapping[str, Any]) -> Any:
    from diffusers.configuration_utils import FrozenDict

    return FrozenDict(settings)


def register_component(library: str, name: str, load: Callable[..., Any], is_ours: Callable[[object], bool]) -> None:
    """Let pipelines save, load and be given the class `library.name`, once something else imports them.

    `load` is called as `load(folder, dtype=..., device_map=...)`. `is_ours` recognises an instance.
    """

    def load_component(original: Any, _: object, args: Any, given: Any) -> Any:
        if given.get("library_name") != library:
            return original(*args, **given)
        folder = os.path.join(given["cached_folder"], given["name"])
        return load(folder, dtype=given.get("dtype", given.get("torch_dtype")), device_map=given.get("device_map"))

    def check_given(original: Any, _: object, args: Any, given: Any) -> None:
        components = (x for arg in args if isinstance(arg, dict) for key, x in arg.items() if key in args)
        if not (args[:1] == (library,) or any(map(is_ours, components))):
            original(*args, **given)

    def has_type(original: Any, _: object, args: Any, given: Any) -> bool:
        return any(map(is_ours, args[:1])) or original(*args, **given)

    import wrapt

    @wrapt.when_imported(PIPELINES)
    def register(module: ModuleType) -> None:
        if all(hasattr(module, x) for x in ("LOADABLE_CLASSES", *HOOKED)):  # or else diffusers must still import
            module.LOADABLE_CLASSES[library] = {name: ["save_pretrained", "from_pretrained"]}
            for function, wrapper in zip(HOOKED, (load_component, check_given, has_type), strict=True):
                wrapt.wrap_function_wrapper(module, function, wrapper)
