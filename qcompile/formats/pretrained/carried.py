"""Carry over the tensors that no graph reads: those that the model's class does not load, and unused parameters.

They are saved unchanged. Whatever else reads them, such as a server's draft head, expects the float model's residual
stream, so they cannot be used once R1 has rotated that stream.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError, first_line
from qcompile.formats.assets import Assets
from qcompile.formats.pretrained.tensors import Tensors
from qcompile.frontend.deferred import Deferred
from qcompile.frontend.state import constant_for, memory_of, tensors_of
from qcompile.ir.program import Constant, Program, is_constant
from qcompile.ir.split_model import SplitModel, programs_of
from qcompile.report import Skip, some
from qcompile.system.torch_private import registries_of, unsaved_buffers
from qcompile.system.transformers_private import from_config, ignored_on_load, loaded_names

COMPUTED = "left out: the model computes such buffers itself"
ROTATED = "R1 has rotated the residual stream that they would read or write"


def with_unloaded(assets: Assets, model: nn.Module, folder: Path | None) -> Assets:
    """Add the tensors in `folder` that the model's class does not load. Those that the caller removed stay out."""
    from transformers import PreTrainedModel

    if (inner := next((x for x in model.modules() if isinstance(x, PreTrainedModel)), None)) is None:
        return assets
    try:
        if folder is None:
            raise QCompileError("its files are not on this machine")
        stored = Tensors(folder, str)
        if names := _unloaded(inner, stored.left()):
            names = _unloaded(inner := _as_loaded(inner, folder), names)
    except (QCompileError, OSError, ValueError, TypeError) as error:
        what = f"any tensors of {assets.source} that the model has not loaded"
        return assets.with_skips(Skip(what, f"they cannot be found: {first_line(error):.200}"))
    computed = [key for key, name in names.items() if is_computed(inner, name)]
    tensors = {key: stored.keep(key) for key in names if key not in computed}
    skips = [Skip(some("tensor", computed), COMPUTED)] if computed else []
    return replace(assets, tensors={**assets.tensors, **tensors}).with_skips(*skips)


def _unloaded(model: Any, keys: Collection[str]) -> dict[str, str]:
    """The checkpoint keys that transformers does not load, each with the name that its renaming rules give."""
    state = model.state_dict(keep_vars=True)
    names = loaded_names(model, keys, state)
    return {key: name for key, name in names.items() if name not in state and key not in state}


def _as_loaded(model: Any, folder: Path) -> Any:
    """Build an empty model as `from_pretrained` does, without the adapters or other changes made to it since."""
    cls: Any = next(cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers"))
    with torch.device("meta"), torch.random.fork_rng([]):
        return from_config(cls, type(model.config).from_pretrained(folder))


def is_computed(model: Any, name: str) -> bool:
    """Whether this is a buffer that older checkpoints hold, such as a causal mask or RoPE's frequencies."""
    owner, _, last = name.rpartition(".")
    if last not in ("weight", "bias") and any(last in unsaved_buffers(x) for x in model.modules()):
        return True
    modules = {place: x for root in (model.base_model, model) for place, x in root.named_modules() if place}
    if owner not in modules:
        return False
    return (last in ("bias", "masked_bias") and not hasattr(modules[owner], "weight")) or is_ignored(model, name)


def is_ignored(model: Any, name: str) -> bool:
    """Whether the model's class lists this key among those that it ignores in a checkpoint."""
    return any(re.search(pattern, name) for pattern in ignored_on_load(model))


def is_within_a_layer(model: nn.Module, name: str) -> bool:
    """Whether the tensor sits under a leaf module, such as a linear. Another tool might then apply it to that layer."""
    for part in name.split(".")[:-1]:
        if (child := registries_of(model)[2].get(part)) is None:
            break
        model = child
    return not list(model.children())


def with_unused(assets: Assets, model: nn.Module, captured: Program) -> Assets:
    """Add the parameters and stored buffers of the model that its graph does not read."""
    unused = {
        name: constant_for(x) if isinstance(x, Deferred) else Constant.of(constant_for(x).stored())
        for name, x in unread(model, captured).items()
    }
    return replace(assets, tensors={**assets.tensors, **unused})


def unread(model: nn.Module, captured: Program) -> dict[str, Tensor]:
    """The parameters and stored buffers that the graph does not read. Tied ones are listed once."""
    tensors = tensors_of(model)
    read = {node.meta["name"] for node in captured.graph.nodes if is_constant(node) and node.users}
    seen, unused = {memory_of(tensors[name]) for name in read & tensors.keys()}, dict[str, Tensor]()
    for name, tensor in tensors.items():
        owner, _, last = name.rpartition(".")
        if memory_of(tensor) not in seen and last not in unsaved_buffers(model.get_submodule(owner)):
            seen.add(memory_of(tensor))
            unused[name] = tensor
    return unused


def report_assets(model: Program | SplitModel, assets: Assets) -> None:
    """Add to the model's report what is carried over and what is left out."""
    report, is_rotated = model.report, any(program.basis_changes["R1"] for program in programs_of(model))
    for skip in assets.left_out:
        report.skip(skip.what, skip.why)
    for names in _by_module(assets.tensors).values():
        size = sum(assets.tensors[name].nbytes for name in names)
        why = f"the compiled model does not run them, so they are carried over as they are ({size / 1e6:,.2f} MB)"
        report.skip(some("tensor", names), why + f". {ROTATED}, so no export takes them" * is_rotated)


def _by_module(tensors: Mapping[str, Constant]) -> dict[str, list[str]]:
    """Group names by their first two parts, so that the report has one short line for each head or tower."""
    groups: dict[str, list[str]] = {}
    for name in tensors:
        groups.setdefault(".".join(name.split(".")[:-1][:2]), []).append(name)
    return groups
