"""Find the classes of transformers and diffusers that a saved model names.

A name from a file never imports anything but one of those two libraries' modules of models.
"""

import dataclasses
import functools
import importlib
import re
import sys
from collections.abc import Mapping
from typing import Any

import torch

_OUTPUT_BASES = ("transformers.utils.generic.ModelOutput", "diffusers.utils.outputs.BaseOutput")
_MODULES = re.compile(r"transformers\.(models\.\w+\.)?modeling_\w+|diffusers\.models(\.[a-z]\w*)+", re.ASCII)


def _full_name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def output_name(cls: type, *, or_base: bool = True) -> str | None:
    """The name to save for a `ModelOutput` or `BaseOutput`: its own if its library defines it, or else that base's."""
    base = next((name for name in map(_full_name, cls.__mro__) if name in _OUTPUT_BASES), None)
    return _full_name(cls) if base and _MODULES.fullmatch(cls.__module__) else base if or_base else None


@functools.cache
def _output_class(name: str) -> type | None:
    module, _, last = name.rpartition(".")
    if not (name in _OUTPUT_BASES or _MODULES.fullmatch(module)):
        return None
    try:
        found = vars(importlib.import_module(module)).get(last)
    except ImportError:  # the library is not installed, or has moved the class
        return None
    return found if isinstance(found, type) and output_name(found) == name else None


def new_output(name: str | None, fields: Mapping[Any, Any]) -> Any:
    """Build the output that `output_name` named. `None` if no installed class has that name and these fields.

    It is also `None` while Dynamo traces, which cannot follow an import by name.
    """
    if name is None or torch.compiler.is_dynamo_compiling() or (cls := _output_class(name)) is None:
        return None
    present = {key: value for key, value in fields.items() if value is not None}
    if dataclasses.is_dataclass(cls):
        known = {field.name: field.default is dataclasses.MISSING for field in dataclasses.fields(cls)}
        required = dict.fromkeys(key for key, is_required in known.items() if is_required)
        return cls(**required | present) if present.keys() <= known.keys() else None
    vars(output := cls(present)).update(dict.fromkeys(fields.keys() - present.keys()))
    return output


def is_diffusers_model(model: object) -> bool:
    """Whether it is a denoiser, an autoencoder or another `ModelMixin`. This does not import diffusers."""
    base = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", None)
    return base is not None and isinstance(model, base) and isinstance(getattr(model, "config", None), Mapping)


def diffusers_class(name: str) -> Any:
    """The model class that diffusers exports under this name, or `None`."""
    try:
        import diffusers.models
    except ImportError:
        return None
    found = getattr(diffusers.models, name, None) if name.isidentifier() else None
    return found if isinstance(found, type) and issubclass(found, diffusers.models.ModelMixin) else None
