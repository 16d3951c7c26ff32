"""Call a model by its arguments' names, and recognise a causal language model."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError
from qcompile.frontend.attributes import package_of
from qcompile.ir.language import TOKEN_INPUTS, LanguageModel
from qcompile.system.torch_private import tree_leaves

_GENERATORS = ("transformers", "peft")  # whose `generate` does what its arguments say


def is_language_model(model: nn.Module) -> bool:
    """Whether `model` has the calling convention of transformers' causal models."""
    config = getattr(model, "config", None)
    generates = hasattr(model, "can_generate") and model.can_generate()  # type: ignore[operator]
    if not generates or model.main_input_name != "input_ids" or getattr(config, "is_encoder_decoder", False):
        return False
    return hasattr(model.get_input_embeddings(), "weight")  # type: ignore[operator]  # and no table for each codebook


def has_custom_generate(model: nn.Module) -> bool:
    """Whether its class has a `generate` that may do anything, since it is not a known library's."""
    owner = next((cls for cls in type(model).__mro__ if "generate" in vars(cls)), None)
    return owner is not None and package_of(owner) not in _GENERATORS


def limits_of(model: Any) -> LanguageModel:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    return LanguageModel(model.get_input_embeddings().weight.shape[0], context if (context or 0) > 0 else None)


def example_tokens(model: Any) -> list[Tensor]:
    limits = limits_of(model)
    length = min(13, limits.context or 13)
    ids = torch.randint(limits.vocabulary, (2, length), generator=torch.Generator().manual_seed(0)).to(model.device)
    return [ids, torch.ones_like(ids), torch.arange(length, device=model.device).repeat(2, 1)]


def forward_parameters(model: nn.Module) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(model.forward).parameters


def call_on_tokens(model: nn.Module, tokens: Mapping[str, Tensor], **settings: Any) -> Any:
    """Call a language model. A mask or positions that `forward` does not name are dropped only if it refuses them."""
    try:
        return model(**tokens, **settings, return_dict=True)
    except TypeError:
        if not (unnamed := [name for name in tokens if name not in (TOKEN_INPUTS[0], *forward_parameters(model))]):
            raise
    return call_on_tokens(model, {name: x for name, x in tokens.items() if name != unnamed[-1]}, **settings)


@contextmanager
def on_example(named: Mapping[str, object]) -> Iterator[None]:
    """Turn an error that the model raises into a `QCompileError` that describes the example."""
    try:
        yield
    except QCompileError:
        raise
    except Exception as error:
        tensors = ((name, x) for name, value in named.items() for x in tree_leaves(value) if isinstance(x, Tensor))
        shapes = ", ".join(f"{name}: {list(x.shape)} {x.dtype}" for name, x in tensors)
        raise QCompileError(
            f"The model itself fails on the example ({shapes}): {error}. Pass inputs that it accepts."
        ) from error


def named_arguments(model: nn.Module, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
    return dict(zip(positional_names(model, len(args)), args, strict=False)) | dict(kwargs)


def positional_names(model: nn.Module, count: int) -> list[str]:
    """The names of `forward`'s positional parameters, extended with `args[i]` to at least `count`."""
    kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
    names = [name for name, parameter in forward_parameters(model).items() if parameter.kind in kinds]
    return names + [f"args[{index}]" for index in range(count - len(names))]


def without_cache(model: nn.Module) -> dict[str, bool]:
    return {"use_cache": False} if "use_cache" in forward_parameters(model) and hasattr(model, "config") else {}


def call_by_name(model: nn.Module, count: int, named: Mapping[str, Any], /, **settings: Any) -> object:
    """Call the model with `named`, passing the first `count` arguments by position."""
    by_position = positional_names(model, count)[:count]
    keywords = {name: value for name, value in named.items() if name not in by_position}
    return model(*(named.get(name) for name in by_position), **settings | keywords)
