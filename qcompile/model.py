"""`CompiledModel`: a quantized model that is called like the original."""

from __future__ import annotations

import copy
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self

import torch
from torch import Tensor, fx, nn

from qcompile.calibration.ranks import ALONE, Ranks
from qcompile.errors import QCompileError
from qcompile.formats import artifact
from qcompile.formats.assets import SENTENCE_SETTINGS, Assets, is_loose_file, is_tokenizer_file
from qcompile.frontend.media import marks_media, media_among, require_taken, takes_media
from qcompile.ir.adapter import Adapter, Adapters
from qcompile.ir.language import MEDIA, Case, LanguageModel
from qcompile.ir.program import Program
from qcompile.ir.split_model import ROOT, SplitModel, one_graph
from qcompile.report import Report
from qcompile.runtime.adapter_methods import AdapterMethods
from qcompile.runtime.bind import Bound, Machine, bind
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.engine import Engine, KernelEngine
from qcompile.runtime.generate import checked_request, generate
from qcompile.runtime.options import SPECULATION, GenerationOptions
from qcompile.runtime.past import cache_among, is_ours
from qcompile.runtime.speculation.pairing import check_assistant
from qcompile.system.libraries import is_diffusers_model
from qcompile.system.threads import threads_left_out, within_cpu_limits

if TYPE_CHECKING:
    from qcompile.runtime.aoti.package import Package
    from qcompile.runtime.own_code.handover import Handover
    from qcompile.runtime.own_code.runner import OwnCode
    from qcompile.runtime.served import Served

_SOUND = ("input_features", "input_values")
_SWITCHES = ("output_hidden_states", "output_attentions", "return_dict")  # in a config, the defaults of a call


class CompiledModel(AdapterMethods, nn.Module):
    """A quantized model, as `compile` and `load` return it. It is for inference: its outputs have no gradients.

    It has an engine that runs the whole model's graph, or a copy of the model's own code, or both. With both, a call
    goes to the graph if the graph takes it.

    Args:
        code: an instance of the original's class, for a split model that cannot be built again from its config.
    """

    graph_module: fx.GraphModule | None
    _engine: Engine | None
    _own: OwnCode | None
    _bound: Bound | None  # the whole graph on its kernels
    _stored: Program | SplitModel | Package
    _prepared: dict[tuple[Adapter, ...], tuple[dict[str, Bound], Engine | None]]  # the parts, with each set of adapters
    _handover: Handover | None = None
    _switches: dict[str, Any]  # as they were in the config at first
    _ranks: Ranks = ALONE  # that compiled it together

    def __init__(
        self, stored: Program | SplitModel | Package, assets: Assets, machine: Machine, code: nn.Module | None = None
    ) -> None:
        super().__init__()
        checksum, assets = assets.checksum, replace(assets, checksum=None)
        self._assets, self.dtype, self._switches = assets, stored.dtype, {}
        # Libraries read a model's dtype and device from its first parameter, so it has an empty one.
        self._marker = nn.Parameter(torch.empty(0, dtype=self.dtype, device=machine.device), requires_grad=False)
        if isinstance(stored, SplitModel):
            from qcompile.frontend.own_code.copies import meta_copy
            from qcompile.runtime.own_code.runner import OwnCode

            self._start(OwnCode(stored, assets, machine, None if code is None else meta_copy(code), checksum), machine)
        else:
            self._start(stored, machine, checksum)
        if self._own and self._engine is None:
            self._own.model  # noqa: B018  (so that code that does not fit is refused now)
        if self._own and self._first_input in _SOUND and assets.json("config.json").get("is_encoder_decoder"):
            self.__class__ = CompiledSpeechModel
        self.eval()

    def _start(self, source: Program | OwnCode | Package, machine: Machine, checksum: str | None = None) -> None:
        """Set up what runs the model on `machine`. `checksum` is that of the artifact that it was just read from."""
        if isinstance(source, Engine):  # a package
            self._own, self._bound, self._stored = None, None, source
            self._engine = source
        else:
            if isinstance(source, Program):
                self._own, self._bound = None, bind(source, machine, checksum=checksum)
                self._stored = self._bound.program
            else:
                self._own, self._bound, self._stored = source, source.parts.get(ROOT), source.stored
            self._engine = KernelEngine(self._bound) if self._bound else None
        self._handover = None
        self._machine, self.graph_module = machine, self._engine.module if self._engine else None
        parts = self._own.parts if self._own else {ROOT: self._bound} if self._bound else {}
        adapters, self._assets = self._assets.adapters, replace(self._assets, adapters=Adapters())
        self._prepared = {(): (parts, self._engine)}
        self._run_with(adapters)

    def _prepare(self, adapters: Adapters) -> None:
        """Make the parts and the engine that have the running adapters. They are kept while those are loaded."""
        if (running := adapters.running) not in self._prepared:
            from qcompile.runtime.adapted import adapted

            parts = {name: adapted(bound, adapters.updates()) for name, bound in self._prepared[()][0].items()}
            self._prepared[running] = parts, KernelEngine(parts[ROOT]) if ROOT in parts else None

    def _run_with(self, adapters: Adapters) -> None:
        self._prepare(adapters)
        if (running := adapters.running) != self._assets.adapters.running:
            parts, self._engine = self._prepared[running]
            self._bound, self.graph_module = parts.get(ROOT), self._engine.module if self._engine else None
            if self._own:
                self._own.adapt(parts, adapters.updates())
        loaded = set(adapters.loaded.values())
        self._prepared = {key: x for key, x in self._prepared.items() if loaded.issuperset(key)}
        self._assets = replace(self._assets, adapters=adapters)

    @property
    def device(self) -> torch.device:
        return self._machine.device

    @property
    def report(self) -> Report:
        """What was done to each layer, which kernel runs it here, and what was left alone."""
        report = copy.deepcopy(self._stored.report)
        bounds = self._own.bound if self._own else list(filter(None, [self._bound]))
        for bound in bounds:
            report.name_kernels(bound.kernel_names)
            if bound.fallback:
                report.skip("generated kernels", bound.fallback)
        for what, why in (item for x in (*bounds, self._own, self._engine) if x for item in x.slowed.items()):
            report.skip(what, why)
        if self.device.type == "cpu" and (left_out := threads_left_out()):
            report.skip(*left_out)
        return report

    @cached_property
    def config(self) -> Any:
        """The source's config, as transformers or diffusers has it, or `None`."""
        config = self._assets.config()
        self._switches = {name: getattr(config, name, None) for name in _SWITCHES}
        return config

    @cached_property
    def processor(self) -> Any:
        """The source's processor of pictures or sound, or `None`."""
        return self._assets.processor()

    @cached_property
    def tokenizer(self) -> Any:
        """The source's tokenizer, or `None`."""
        return self._assets.tokenizer()

    @within_cpu_limits
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        kwargs, has_media = self._checked(kwargs | self._changed_switches(args, kwargs))
        if (own := self._own) is None:
            return self._call_graph(args, kwargs)
        if own.matches_graph() and not has_media and not self._needs_own_cache(own, kwargs):
            with own.taking_over("the graph, for some calls"):
                if self._limits and own.has_code:
                    self._limits.require(Case.EXTRAS)
                return self._call_graph(args, kwargs)
        from qcompile.runtime.own_code.own_cache import with_own_cache

        with with_own_cache(own, kwargs, self.dtype):
            return own.forward(args, kwargs, self.dtype)

    def _needs_own_cache(self, own: OwnCode, kwargs: dict[str, Any]) -> bool:
        """Whether a call asks for a cache that only the own code can keep, or to which it may add pictures."""
        cache = cache_among(kwargs)
        if not (own.has_code and self._engine and self._limits and (cache is not None or kwargs.get("use_cache"))):
            return False
        if not (self._engine.why_no_step() or (takes_media(own.model) and not is_ours(cache))):
            return False
        own.slowed.setdefault("the graph, for calls with a cache", "the model's own code ran, with its own cache")
        return True

    def _changed_switches(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """What the caller has changed in `config` and left out of this call, as arguments."""
        now = {name: getattr(vars(self).get("config"), name, None) for name in _SWITCHES}
        changed = {name: x for name, x in now.items() if x not in (None, self._switches.get(name))}
        by_position = self._engine.signature.positional[: len(args)] if self._engine else ()
        return {name: x for name, x in changed.items() if kwargs.get(name) is None and name not in by_position}

    def _checked(self, kwargs: dict[str, Any]) -> tuple[dict[str, Any], bool]:
        """A language model's keywords without those that say nothing, and whether the rest have pictures or sound."""
        own = self._own
        if not (limits := self._limits or (own and own.stored.language_model)):
            return kwargs, False
        if own and not own.has_code:  # the graph's refusal says how to give it the code
            return limits.without_zeros(kwargs), False
        for name in (names := media_among(kwargs)):
            require_taken(name, own.model if own else None, self._assets.json("config.json"))
        if names or (own and marks_media(kwargs) and takes_media(own.model)):
            return kwargs, True
        return limits.without_zeros(kwargs), False

    def _call_graph(self, args: Any, kwargs: Any) -> Any:
        assert self._engine is not None
        caches = getattr(vars(self).get("config"), "use_cache", None) is not False  # the caller may have set it
        named = self._engine.signature.by_name(args, kwargs)
        return self._engine.call(named, self.dtype, has_config="config.json" in self._assets.files, caches=caches)

    @property
    def _limits(self) -> LanguageModel | None:
        """Set if the graph is a causal language model's."""
        return self._engine.signature.language_model if self._engine is not None else None

    @within_cpu_limits
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Continue prompts, with the arguments and the result of transformers' `generate`."""
        own, engine, defaults, kwargs = self._own, self._engine, self.generation_defaults(), self._checked(kwargs)[0]
        kwargs = {name: x for name, x in kwargs.items() if x is not None or not MEDIA.fullmatch(name)}
        inputs = own and own.has_code and self._limits and own.model_inputs(kwargs)
        defaults, ours = self._with_assistant(defaults, kwargs)
        if engine and (own is None or self._graph_generates(own, engine, bool(inputs), defaults, args, ours)):
            if own is None or not inputs:
                return generate(engine.decoder, defaults, *args, **ours)
            if (result := self._handover_of(own, engine).generate(defaults, args, ours, self.dtype)) is not None:
                return result
        assert own is not None
        if isinstance(assistant := kwargs.get("assistant_model"), CompiledModel):
            kwargs = kwargs | {"assistant_model": assistant._as_assistant(own)}
        from qcompile.runtime.own_code.own_cache import has_all_cached, with_own_cache

        with with_own_cache(own, kwargs, self.dtype, starts_again=has_all_cached(args, kwargs)):
            return own.generate(args, kwargs, self.dtype, lambda: self.generation_config, engine)

    def _graph_generates(
        self, own: OwnCode, engine: Engine, has_inputs: bool, defaults: Any, args: Any, kwargs: Any
    ) -> bool:
        """Whether a session can decode for this call. If the own code must, the report says why."""
        if not (self._limits and own.matches_graph()):
            return False
        is_served = has_inputs  # the hand-over checks such a call
        if not has_inputs:
            with own.taking_over("qcompile's generate, for some calls"):
                is_served = bool(checked_request(self._limits, defaults, args, kwargs))
        if is_served and own.has_code and (why := engine.why_no_step()):
            own.slowed.warn("qcompile's generate", f"{why}, so the model's own runs, with its own cache")
            return False
        return is_served

    def for_scheduler(self, adapters: tuple[str, ...]) -> Served:
        """This model with just those of its adapters running, whichever are active."""
        model, wanted = self, replace(self.lora_adapters, active=adapters, is_enabled=True)
        if wanted.running != self.lora_adapters.running:
            (model := copy.deepcopy(self))._run_with(wanted)
        from qcompile.runtime.served import Served

        return Served(model._engine, model._own, self.dtype, self.device)

    def speculation_options(self, **given: Any) -> GenerationOptions:
        """Check `generate`'s arguments for speculation, and fill in those that the generation config has."""
        if given.get("assistant_model") is not None and not self._step_decoder:
            raise QCompileError("This model has no decode step, so it cannot take an assistant here.")
        defaults, given = self._with_assistant(self.generation_defaults(), given)
        given = {name: x for name, x in given.items() if x is not None}
        return GenerationOptions.resolve({x: defaults[x] for x in SPECULATION if x in defaults}, (), given)

    @property
    def _step_decoder(self) -> Decoder | None:
        """The graph's decoder, unless the own code generates for lack of a step."""
        engine = self._engine
        return engine.decoder if engine and self._limits and not (self._own and engine.why_no_step()) else None

    def _with_assistant(self, defaults: dict[str, Any], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The defaults and the keywords for sessions, which take an assistant's decoder, if both models have one."""
        if not isinstance(assistant := kwargs.get("assistant_model"), CompiledModel):
            return defaults, kwargs
        if kwargs.get("assistant_tokenizer") is not None:  # only the own code can translate between tokenizers
            return defaults, kwargs
        if not ((assisted := self._step_decoder) and (decoder := assistant._step_decoder)):
            return defaults, kwargs
        check_assistant(assisted, self._assets, decoder, assistant._assets)
        own = {"num_assistant_tokens": assistant.generation_defaults().get("num_assistant_tokens")}
        return own | defaults, kwargs | {"assistant_model": decoder}

    def _as_assistant(self, assisted: OwnCode) -> Any:
        """The own code, since transformers drives an assistant through its private methods and its cache."""
        if not (self._own and self._own.has_code):
            why = "the model's own code generates, and cannot drive an assistant that is a graph alone"
            return assisted.slowed.warn("assistant_model", why)
        assistant = copy.copy(self._own.model)
        assistant.generation_config = copy.deepcopy(self.generation_config)
        return assistant

    def _handover_of(self, own: OwnCode, engine: Engine) -> Handover:
        if not (self._handover and self._handover.own is own and self._handover.source is engine.decoder):
            from qcompile.runtime.own_code.handover import Handover

            self._handover = Handover(own, engine.decoder)
        return self._handover

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write an artifact for `qcompile.load`, with any loaded adapters. It replaces only an earlier artifact."""
        self._save(folder, self._current_assets())

    def _save(self, folder: str | os.PathLike[str], assets: Assets) -> None:
        stored = replace(self._saveable(), report=replace(self._stored.report, layers=self.report.layers))
        self._ranks.write_once(folder, lambda: artifact.save(stored, assets, folder))

    def _saveable(self) -> Program | SplitModel:
        if isinstance(self._stored, Engine):
            raise QCompileError(
                "A package cannot be saved or exported again. Copy its folder, or start from an artifact."
            )
        return self._stored

    @within_cpu_limits
    def export(
        self, folder: str | os.PathLike[str], format: str, *, tensor_parallel: int = 1, allow: str | Iterable[str] = ()
    ) -> None:
        """Write the model for another runtime, exactly or not at all.

        Args:
            folder: a new or empty folder, or for GGUF a new file.
            format: "compressed-tensors", "gptq", "awq", "gguf", "dense", or "aoti" for an AOTInductor package.
            tensor_parallel: check that the model can be split across this many GPUs.
            allow: "g_idx", "hadamard", "global_scales" or "interleaved", to write what some readers would ignore;
                "no_vocabulary", for a GGUF file that takes only token ids.
        """
        if format == "aoti" and (tensor_parallel != 1 or allow):
            raise QCompileError("The format 'aoti' takes neither tensor_parallel nor allow. Leave them out.")
        self._assets.adapters.refuse_export(format)
        if format != "aoti":
            from qcompile.formats.external.writing import writer_for

            return writer_for(format, tensor_parallel).export(self._saveable(), self._current_assets(), folder, allow)
        from qcompile.runtime import aoti

        with one_graph(self._saveable(), format) as program:
            assert self._bound
            aoti.export(replace(self._bound, program=program), self._current_assets(), folder)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Implements `to`, `cuda` and `half`. Weights stay packed: a device repacks them, a dtype is the outputs'."""
        wanted = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if wanted.device != self.device:
            if isinstance(self._stored, Engine):
                raise QCompileError(
                    f"A package runs only on the CPU, not on {wanted.device}. Load an artifact instead."
                )
            (machine := replace(self._machine, device=wanted.device)).check()
            self._start(self._own.copy(machine) if self._own else self._stored, machine)  # type: ignore[arg-type]
        self.dtype, self._marker = wanted.dtype, nn.Parameter(wanted, requires_grad=False)
        return self

    def __getattr__(self, name: str) -> Any:
        """Look in the own code for the rest of the original's interface, such as `get_encoder`."""
        try:
            return super().__getattr__(name)
        except AttributeError:
            if not (self._is_own_codes(name) or self._is_pipelines_method(name)):
                raise
        return vars(self)["_own"].get(name, self.dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_own_codes(name):
            return vars(self)["_own"].set(name, value)
        if not self._is_ours(name) and (engine := vars(self).get("_engine")) and name in engine.signature.attributes:
            raise QCompileError(
                f"Setting {name} would have no effect: the graph has fixed the value that it had. Set it on the "
                "original, and compile that again."
            )
        super().__setattr__(name, value)

    def _is_ours(self, name: str) -> bool:
        return name in (*vars(self), *CompiledModel.__annotations__) or hasattr(type(self), name)

    def _is_own_codes(self, name: str) -> bool:
        own = vars(self).get("_own")
        return own is not None and own.has_code and not name.startswith("_") and not self._is_ours(name)

    def _is_pipelines_method(self, name: str) -> bool:
        """diffusers' pipelines also call their models' private methods, as to clear a cache between two prompts."""
        own = vars(self).get("_own")
        is_built = own is not None and "model" in vars(own) and is_diffusers_model(own.model)
        return is_built and not name.startswith("__") and callable(getattr(type(vars(own)["model"]), name, None))

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Copy the model. Nothing writes to the weights, so copies share them."""
        twin = object.__new__(type(self))
        vars(twin).update({name: copy.copy(x) if isinstance(x, dict | set) else x for name, x in vars(self).items()})
        for name in {"config", "generation_config"} & vars(self).keys():
            vars(twin)[name] = copy.deepcopy(vars(self)[name], memo)
        twin._own = self._own and self._own.copy(self._machine)
        return twin

    def __reduce__(self) -> NoReturn:
        raise QCompileError("A compiled model cannot be pickled. Use its save method, and qcompile.load.")

    # What transformers' pipelines and lm-eval ask of a model:

    input_modalities = output_modalities = "text"

    @property
    def main_input_name(self) -> str:
        own = self._own.model if self._own and self._own.has_code and not self._limits else None
        return getattr(own, "main_input_name", self._first_input)

    @property
    def _first_input(self) -> str:
        if self._engine is None:
            return getattr(self._own and self._own.model, "main_input_name", "input_ids")
        return next((x.name for x in self._engine.signature.inputs), "")

    @property
    def base_model_prefix(self) -> str:
        from qcompile.frontend.state import model_class

        return getattr(model_class(self._assets.model_class or ""), "base_model_prefix", "")

    @property
    def name_or_path(self) -> str:
        return self._assets.source or ""

    @cached_property
    def generation_config(self) -> Any:
        """The defaults of `generate`, which sees any change to them."""
        from transformers import GenerationConfig

        return GenerationConfig.from_dict(self._assets.json("generation_config.json"))

    def generation_defaults(self) -> dict[str, Any]:
        """`generation_config` as a dict."""
        if "generation_config" in vars(self):
            return self.generation_config.to_diff_dict()
        return self._assets.json("generation_config.json")  # which does not wait for transformers to be imported

    def _prepare_generation_config(self, generation_config: Any = None, **changes: Any) -> tuple[Any, dict[str, Any]]:
        """Older pipelines call this: a config with the model's defaults and `changes`, and the changes left over."""
        config = copy.deepcopy(generation_config or self.generation_config)
        config.update(**{key: x for key, x in self.generation_defaults().items() if getattr(config, key, None) is None})
        return config, config.update(**changes)

    def can_generate(self) -> bool:
        return bool(self._limits or (self._own and self._own.has_code and self._own.can_generate()))

    def tie_weights(self) -> None:
        """Weights that were tied are one weight here, so there is nothing to do."""

    def _current_assets(self) -> Assets:
        assets = self._assets.with_labels_of(self.config) if "config" in vars(self) else self._assets
        if "generation_config" not in vars(self):
            return assets
        return assets.updated({"generation_config.json": self.generation_config.to_json_string().encode()})

    def save_pretrained(self, save_directory: str | os.PathLike[str], **settings: Any) -> None:
        """`save`, with no checksums on the files that a tokenizer or sentence-transformers may replace afterwards."""
        if unknown := settings.keys() - {"safe_serialization"}:
            raise QCompileError(f"save_pretrained does not support the argument {min(unknown)!r}. Leave it out.")
        folder, assets = Path(os.path.expanduser(save_directory)), self._current_assets()
        loose = {name: content for name, content in assets.files.items() if is_loose_file(name)}
        if (folder / SENTENCE_SETTINGS).is_file():  # sentence-transformers writes this one first
            loose[SENTENCE_SETTINGS] = (folder / SENTENCE_SETTINGS).read_bytes()
        listed = replace(assets, files={name: x for name, x in assets.files.items() if name not in loose})
        present = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
        if present and not artifact.is_artifact(folder) and all(map(is_loose_file, present)):
            with tempfile.TemporaryDirectory(prefix=".qcompile-", dir=folder) as staging:  # the others came first
                self._save(staging, listed)
                for file in sorted(Path(staging).iterdir(), key=lambda file: file.name == artifact.MANIFEST):
                    shutil.move(file, folder)
            if any(map(is_tokenizer_file, present)):
                loose = {name: x for name, x in loose.items() if not is_tokenizer_file(name)}
        else:
            self._save(folder, listed)
        Assets(loose).write(folder)


class CompiledSpeechModel(CompiledModel):
    """An encoder-decoder of sound. transformers' speech pipeline tells one from a CTC model by its class's name."""
