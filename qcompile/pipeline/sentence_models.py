"""Compile a model of sentence-transformers: its inner transformers model is compiled, and its other modules stay."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from qcompile.errors import QCompileError
from qcompile.frontend.attributes import package_of
from qcompile.frontend.calls import forward_parameters
from qcompile.model import CompiledModel


def wants_inner_model(model: object, example_inputs: object, example_kwargs: object) -> bool:
    """Whether it is a `SentenceTransformer` or the like, with no example of a call to the whole of it."""
    if not (isinstance(model, nn.Sequential) and "sentence_transformers" in map(package_of, type(model).mro())):
        return False
    is_named = isinstance(example_kwargs, Mapping) and next(iter(forward_parameters(model))) in example_kwargs
    return example_inputs is None and not is_named


def compiled_within(compile: Callable[..., CompiledModel], given: Mapping[str, Any]) -> Any:
    """Copy `given["model"]`, with `compile(**given)` applied to each transformers model within it."""
    model = given["model"]
    holders: list[Any] = [x for x in model.modules() if isinstance(getattr(type(x), "auto_model", None), property)]
    if not holders:
        raise QCompileError(f"This {type(model).__name__} holds no transformers model, so there is nothing to compile.")
    methods = {entry["method"] for holder in holders for entry in getattr(holder, "modality_config", {}).values()}
    if others := sorted(methods - {"forward"}):
        raise QCompileError(
            f"This {type(model).__name__} calls its model's {others[0]}, and only forward is compiled. Compile the "
            "submodules that it runs, such as text_model, and assign each in its place."
        )
    compiled: dict[int, Any] = {}
    for holder in (holder for holder in holders if id(holder.auto_model) not in compiled):
        tool = getattr(holder, "processor", holder.tokenizer) if given["tokenizer"] is None else given["tokenizer"]
        compiled[id(holder.auto_model)] = compile(**{**given, "model": holder.auto_model, "tokenizer": tool})
    first = next(iter(compiled.values()))
    result = copy.deepcopy(model, compiled).to(first.device)
    result.report = first.report
    return result.eval()
