"""The methods that load and choose a compiled model's adapters, with the names and meanings of transformers' own."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from qcompile.errors import QCompileError, located_at, suggest, warn
from qcompile.formats.artifact import is_artifact
from qcompile.formats.assets import Assets
from qcompile.formats.pretrained.source import Source, hub_errors
from qcompile.ir.adapter import Adapter, Adapters, LowRank, Replacement
from qcompile.ir.program import Program
from qcompile.ir.split_model import SplitModel, programs_of
from qcompile.report import some
from qcompile.system.transformers_private import loaded_names

if TYPE_CHECKING:
    from qcompile.formats.pretrained.lora import Lora
    from qcompile.runtime.aoti.package import Package
    from qcompile.runtime.own_code.runner import OwnCode

_HUB_ARGUMENTS = ("subfolder", "revision", "token", "cache_dir", "force_download", "local_files_only")


class AdapterMethods:
    """A part of `CompiledModel`, which supplies the attributes and the first two methods. A failure changes nothing."""

    _assets: Assets
    _own: OwnCode | None
    _stored: Program | SplitModel | Package

    def _prepare(self, adapters: Adapters) -> None:
        raise NotImplementedError

    def _run_with(self, adapters: Adapters) -> None:
        raise NotImplementedError

    def load_adapter(
        self,
        peft_model_id: str | os.PathLike[str],
        adapter_name: str | None = None,
        *,
        hotswap: bool = False,
        adapter_kwargs: Mapping[str, Any] | None = None,
        **hub: Any,
    ) -> None:
        """Load a LoRA from its folder or hub id, and make it the active adapter. Nothing is quantized again.

        Args:
            adapter_name: "default" if left out.
            hotswap: replace the loaded adapter of that name, and leave the choice of active ones as it is.
            adapter_kwargs, hub: `subfolder`, `revision`, `token` and the like.
        """
        name, adapters, hub = adapter_name or "default", self._assets.adapters, {**(adapter_kwargs or {}), **hub}
        if not isinstance(peft_model_id, str | os.PathLike) or not isinstance(name, str):
            raise QCompileError("load_adapter takes a folder or a hub id, and a string for adapter_name.")
        for unknown in sorted(hub.keys() - _HUB_ARGUMENTS):
            raise QCompileError(f"load_adapter does not support the argument {unknown!r}. Leave it out.")
        if hotswap:
            self._known(name)
        elif name in adapters.loaded:
            raise QCompileError(
                f"An adapter named {name!r} is loaded already. Pass another adapter_name, or hotswap=True."
            )
        source = os.path.expanduser(peft_model_id)
        with located_at(f"The adapter {source} cannot be loaded"):
            with hub_errors("there is no such folder, and the hub says:", "Give a folder or a hub id"):
                subfolder, revision = hub.pop("subfolder", None), hub.pop("revision", None)
                from qcompile.formats.pretrained.lora import read_lora

                lora = read_lora(Source.of(source, None if os.path.isdir(source) else revision, **hub), subfolder)
            alone = Adapters({**adapters.loaded, name: self._fitted(lora)}, (name,))
            self._prepare(alone)  # even if it is not to run yet, so that whatever is wrong with it shows now
        self._choose(replace(alone, active=adapters.active if hotswap else (name,), is_enabled=adapters.is_enabled))
        if lora.base and self._assets.source and not _may_be_same(lora.base, self._assets.source):
            warn(
                f"The adapter {source} was trained on {lora.base}, and this model was made from {self._assets.source}. "
                "Their shapes agree, but the results are right only if their weights do too."
            )

    @property
    def lora_adapters(self) -> Adapters:
        """The loaded adapters, and which of them run."""
        return self._assets.adapters

    def set_adapter(self, adapter_name: str | Sequence[str]) -> None:
        """Choose the active adapter. The updates of several are added together."""
        self._choose(replace(self._assets.adapters, active=self._known(adapter_name)))

    def active_adapters(self) -> list[str]:
        """The names that were last loaded or set, even while adapters are disabled."""
        return list(self._known(self._assets.adapters.active))

    def disable_adapters(self) -> None:
        """Run as the base alone, until `enable_adapters`."""
        self._known(())
        self._run_with(replace(self._assets.adapters, is_enabled=False))

    def enable_adapters(self) -> None:
        self._known(())
        self._run_with(replace(self._assets.adapters, is_enabled=True))

    def delete_adapter(self, adapter_names: str | Sequence[str]) -> None:
        """Free some adapters. If no active one is left, the first that is still loaded becomes active."""
        self._run_with(self._assets.adapters.without(self._known(adapter_names)))

    def _choose(self, adapters: Adapters) -> None:
        for layer, updates in replace(adapters, is_enabled=True).updates().items():
            if sum(isinstance(update, Replacement) for update in updates) > 1:
                raise QCompileError(f"More than one of the active adapters would replace {layer}. Choose one of them.")
        self._run_with(adapters)
        if not adapters.is_enabled:
            warn("Adapters are disabled, so the model still runs as its base. Call enable_adapters().")

    def _fitted(self, lora: Lora) -> Adapter:
        """The adapter, once it is known to fit, under the names that this model's linears have."""
        from qcompile.frontend.state import tensors_of
        from qcompile.runtime.adapted import linear_shapes
        from qcompile.runtime.aoti.package import Package
        from qcompile.runtime.own_code.adapters import module_shapes

        if isinstance(self._stored, Package):
            raise QCompileError("a package takes no adapters. Load the artifact that it was exported from.")
        shapes, updates = linear_shapes(programs_of(self._stored)), lora.adapter.updates
        if updates.keys() - shapes.keys() and self._own and self._own.has_code:
            shapes = module_shapes(model := self._own.model) | shapes
            if self._own.stored.origin.attention and hasattr(model, "base_model_prefix"):
                # transformers has moved the modules of many models since their adapters were saved.
                names = loaded_names(model, [f"{x}.weight" for x in updates if x not in shapes], tensors_of(model))
                updates = {names.get(f"{x}.weight", x).removesuffix(".weight"): y for x, y in updates.items()}
                if self._own.stored.language_model:
                    updates = {_in_language_model(model, x, shapes): y for x, y in updates.items()}
        _check_fit(lora := replace(lora, adapter=Adapter(updates)), shapes)
        return lora.adapter

    def _known(self, given: str | Sequence[str]) -> tuple[str, ...]:
        if not (loaded := self._assets.adapters.loaded):
            raise QCompileError("No adapter is loaded. Call load_adapter first.")
        names = given if isinstance(given, list | tuple) else [given]
        for name in (name for name in names if not isinstance(name, str) or name not in loaded):
            raise QCompileError(
                f"No adapter named {name!r:.80} is loaded. This model has {', '.join(map(repr, loaded))}."
            )
        return tuple(dict.fromkeys(names))  # type: ignore[arg-type]


def _in_language_model(model: Any, name: str, linears: Collection[str]) -> str:
    """A layer's name in a vision-language model, if the adapter was trained on its language model alone."""
    if name in linears:
        return name
    decoder = model.get_decoder()
    moved = (f"{path}.{name.partition('.')[2]}" for path, x in model.named_modules() if x is decoder)
    return next((x for x in moved if x in linears), name)


def _check_fit(lora: Lora, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse an adapter whose layers are not this model's."""
    updates = lora.adapter.updates
    another = "it was trained on another base" + (f" ({lora.base:.200})" if lora.base else "")
    for name, update in updates.items():
        if name not in shapes and isinstance(update, Replacement):
            raise QCompileError(
                f"it replaces {name}, which is not a linear of this model. Compile the adapter's folder instead, which "
                "merges it into its float base."
            )
        if name not in shapes:
            raise QCompileError(
                f"{another}: it adapts {name}, and this model has no such linear. {suggest(name, shapes)}"
            )
        own = update.shape if isinstance(update, LowRank) else tuple(update.weight.shape)
        if own != shapes[name] and not (isinstance(update, Replacement) and own[::-1] == shapes[name]):
            raise QCompileError(f"{another}: its {name} is {list(own)}, and this model's is {list(shapes[name])}.")
    kinds = {_unnumbered(name) for name in updates}
    targeted = (name for name in shapes if lora.targets and re.fullmatch(lora.targets, name))
    if lacking := [name for name in targeted if name not in updates and _unnumbered(name) in kinds]:
        raise QCompileError(f"{another}, with fewer layers: it has nothing for {some('target', lacking, 2)}.")


def _unnumbered(name: str) -> str:
    return re.sub(r"\.\d+\.", "..", name)


def _may_be_same(first: str, second: str) -> bool:
    """Whether two folders or hub ids may name one model. The hub's cache has the name higher up in a path."""
    names = [{PurePath(x).name.lower(), *re.findall(r"models--[^/]+--([^/]+)", x.lower())} for x in (first, second)]
    return is_artifact(first) or not names[0].isdisjoint(names[1])
