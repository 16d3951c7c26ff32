"""Merge a model's PEFT adapters into a copy of it, which then has the class, the names and the speed of its base.

PEFT does each layer's arithmetic, so this serves every method that it can merge. On a CPU a merged matrix is computed
whenever it is read, so the copy takes no memory.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.errors import first_line
from qcompile.frontend.deferred import Deferred
from qcompile.frontend.own_code.copies import copy_with
from qcompile.frontend.state import memory_of, set_tensor, tensors_of
from qcompile.report import Skip
from qcompile.system.transformers_private import forget_adapters


class _UnmergeableError(Exception):
    """The message says why."""


def merged(model: nn.Module) -> tuple[nn.Module, tuple[Skip, ...]]:
    """Return a copy with the active adapters merged. With none, or with the reason why not, return `model` itself."""
    if "peft" not in sys.modules or not any(map(_is_pefts, model.modules())):
        return model, ()
    import peft

    try:
        for module in model.modules():
            _check(module)
        result: Any = _merged_within(copy_with(model, lambda _, x: x))
    except _UnmergeableError as error:
        return model, (Skip("merging the adapter", f"{error}, so it is compiled as part of the model"),)
    if isinstance(result, peft.PeftModel | peft.PeftMixedModel):
        result = result.base_model.model
    forget_adapters(result)
    _untie(result)
    return result, ()


def _is_pefts(module: nn.Module) -> bool:
    return any(cls.__module__.startswith("peft.") for cls in type(module).__mro__)


def _check(module: nn.Module) -> None:
    """Refuse the methods that do more than wrap layers."""
    import peft
    from peft.tuners.tuners_utils import BaseTuner

    if isinstance(module, peft.PeftModel):
        tuner, config = module.base_model, module.active_peft_config
        if not isinstance(tuner, BaseTuner) or isinstance(tuner, peft.XLoraModel):
            raise _UnmergeableError(f"{peft.PeftType(config.peft_type).value} is no change to the weights")


def _merged_within(module: Any) -> nn.Module:
    """Replace each of PEFT's wrappers, which may be `module` itself, by a plain layer. No tensor is written to."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper, ModulesToSaveWrapper

    if isinstance(module, ModulesToSaveWrapper):
        saved = [] if module.disable_adapters else [x for x in module.active_adapters if x in module.modules_to_save]
        return _merged_within(module.modules_to_save[saved[0]] if saved else module.original_module)
    if isinstance(module, BaseTunerLayer | AuxiliaryTrainingWrapper):
        layer = _merged_layer(module)
        for name, x in tensors_of(layer).items():
            if x.ndim > 1 and x.is_cpu and isinstance(x, nn.Parameter):
                set_tensor(layer, name, _on_demand(module, name, x))
        return _merged_within(layer)
    for name, child in module.named_children():
        module.add_module(name, _merged_within(child))
    return module


@torch.no_grad()
def _merged_layer(wrapper: Any) -> nn.Module:
    """Merge a copy of one wrapper, as `merge_and_unload` would."""
    own: Any = copy_with(wrapper, lambda _, x: (x.load() if isinstance(x, Deferred) else x.detach()).clone())
    merges = not (own.disable_adapters or getattr(own, "merged", False))
    try:
        if own.disable_adapters and getattr(own, "merged", False):
            own.unmerge()
        if hasattr(own, "unload_and_optionally_merge_module"):
            return own.unload_and_optionally_merge_module(merge=merges, safe_merge=False, adapter_names=None)
        if merges:
            own.merge()
    except (NotImplementedError, RuntimeError, ValueError, TypeError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise _UnmergeableError(f"PEFT cannot merge it ({first_line(error) or type(error).__name__:.200})") from error
    return own.base_layer


def _on_demand(wrapper: Any, name: str, like: Tensor) -> nn.Parameter:
    value = Deferred(torch.empty(like.shape, dtype=like.dtype, device="meta"), partial(_merged_tensor, wrapper, name))
    value.is_final = True
    return nn.Parameter(value, requires_grad=False)


def _merged_tensor(wrapper: nn.Module, name: str) -> Tensor:
    with torch.inference_mode(False), torch.autocast("cpu", enabled=False):
        return _merged_layer(wrapper).get_parameter(name).detach().contiguous()


def _untie(model: Any) -> None:
    """Correct the config if the adapter has given the table and the head different weights."""
    is_tied = hasattr(model, "get_output_embeddings") and getattr(model.config, "tie_word_embeddings", False)
    if not is_tied or not hasattr(head := model.get_output_embeddings(), "weight"):
        return
    if memory_of(head.weight) != memory_of(getattr(model.get_input_embeddings(), "weight", head.weight)):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
