"""The compiled model: called like the original, on generated kernels."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, Self

import torch
from torch import Tensor, fx, nn

from qcompile.calibration.ranks import ALONE, Ranks
from qcompile.errors import NotCapturedError, QCompileError, QCompileWarning
from qcompile.formats import artifact
from qcompile.formats.assets import Assets
from qcompile.formats.external.writing import Format
from qcompile.ir.language import TOKEN_INPUTS, Case, LanguageModel, TokenTypes
from qcompile.ir.nodes import type_of
from qcompile.ir.program import Program
from qcompile.ir.split_model import SplitModel
from qcompile.ir.variants import Change, with_chosen_positions, with_documents_apart, with_token_types, without_padding
from qcompile.report import Report
from qcompile.runtime import aoti
from qcompile.runtime.bind import Bound, Machine, bind
from qcompile.runtime.generate import generate
from qcompile.runtime.session import Decoder, Session
from qcompile.runtime.step import NoStepError, derive_step
from qcompile.runtime.target import KernelBuildError
from qcompile.runtime.torch_session import TorchSession, UncachedSession
from qcompile.transformers_model import TransformersModel

_TENSORS = (*TOKEN_INPUTS, "token_type_ids", "labels")
_LANGUAGE_ARGUMENTS = (*_TENSORS, "logits_to_keep", "return_dict")


class CompiledModel(TransformersModel, nn.Module):
    """What `compile` and `load` return. It is for inference: its outputs have no gradients."""

    graph_module: fx.GraphModule
    _ranks: Ranks = ALONE  # that compiled it together

    def __init__(self, program: Program, assets: Assets, machine: Machine) -> None:
        super().__init__()
        self.assets = assets
        self.dtype = self._own_dtype = program.dtype
        self._signature = program.signature
        self._bind(program, machine)
        self.eval()

    def _bind(self, program: Program, machine: Machine) -> None:
        self._adopt(bind(program, machine))

    def _adopt(self, bound: Bound) -> None:
        self._bound = bound
        self._slowed: dict[str, str] = {"generated kernels": bound.fallback} if bound.fallback else {}
        self._output_dtypes = [type_of(node).dtype for node in bound.program.outputs]
        self.__dict__.pop("_decoder", None)
        self.graph_module = self._bound.module

    @property
    def device(self) -> torch.device:
        return self._bound.machine.device

    @property
    def report(self) -> Report:
        """What was done to each layer, which kernel runs it here, and what was left alone."""
        report = copy.deepcopy(self._stored.report)
        report.name_kernels(self._kernel_names())
        for what, why in self._slowed.items():
            report.skip(what, why)
        return report

    @property
    def _stored(self) -> Program | SplitModel:
        return self._bound.program

    def _kernel_names(self) -> dict[str, str]:
        return self._bound.kernel_names

    @cached_property
    def config(self) -> Any:
        """The source's transformers config, or `None`."""
        return self.assets.config()

    @cached_property
    def processor(self) -> Any:
        """The source's processor of pictures or sound, or `None`."""
        return self.assets.processor()

    @cached_property
    def tokenizer(self) -> Any:
        """The source's tokenizer, or `None`."""
        return self.assets.tokenizer()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        signature = self._signature
        named = signature.by_name(args, kwargs)
        if signature.language_model:
            return self._language_forward(signature.language_model, named)
        is_uncached = named.get("use_cache") is False and "config.json" in self.assets.files  # as at capture
        served = {"use_cache": is_uncached, "token_type_ids": signature.token_types is not None}
        given = {name: x for name, x in named.items() if name in signature.arguments.keys or not served.get(name)}
        inputs = signature.bind((), given)
        changes, more = self._changes_for(named, inputs)
        try:
            return signature.result.fill(iter(self._run([*inputs, *more], *changes)))
        except (QCompileError, torch.OutOfMemoryError):
            raise
        except (RuntimeError, IndexError) as error:  # as where one input's size must follow from another's
            shapes = ", ".join(
                f"{spec.name}: {list(x.shape)}" for spec, x in zip(signature.inputs, inputs, strict=True)
            )
            raise QCompileError(
                f"The model fails on these inputs ({shapes}): {error}. Pass inputs that the original accepts."
            ) from error

    @torch.no_grad()
    def _run(self, inputs: list[Any], *changes: Change) -> list[Tensor]:
        with torch.autocast(self.device.type, enabled=False):  # each kernel is built for one dtype
            outputs, own = [y.contiguous() for y in self._run_graph(inputs, changes)], self._own_dtype
        return [
            y.to(self.dtype if dtype == own else dtype) for y, dtype in zip(outputs, self._output_dtypes, strict=True)
        ]

    def _run_graph(self, inputs: list[Any], changes: Sequence[Change]) -> list[Tensor]:
        module = self._bound.variant(*changes) if changes else self.graph_module
        return list(module(*map(self._bound.placement, inputs)))

    def _changes_for(self, named: Mapping[str, Any], inputs: list[Tensor]) -> tuple[list[Change], list[Any]]:
        """Those that a call needs made to the graph, and the inputs that they add."""
        signature, types = self._signature, named.get("token_type_ids")
        if named.get("use_cache") is None and getattr(vars(self).get("config"), "use_cache", None) is False:
            named = {**named, "use_cache": False}  # the caller may have set it since
        changes: list[Change] = [with_documents_apart] if signature.separates(named) else []
        if types is None or "token_type_ids" in signature.arguments.keys or signature.token_types == TokenTypes():
            return changes, []
        if signature.token_types is None:
            raise NotCapturedError("The model's graph does not take token_type_ids. Leave them out.")
        if not isinstance(types, Tensor) or types.shape != inputs[0].shape or types.is_floating_point():
            raise QCompileError(f"token_type_ids must be integers shaped like input_ids, {list(inputs[0].shape)}.")
        return [*changes, with_token_types(signature.token_types)], [types.long()]

    def _logits(
        self,
        ids: Tensor,
        mask: Tensor,
        positions: Tensor,
        named: Mapping[str, Any] | None = None,
        keep: Tensor | slice | None = None,
    ) -> Tensor:
        """Of the positions to `keep`, on the variant of the graph that does least. `named` is the caller's call."""
        inputs = self._signature.checked([ids, mask, positions])
        changes, more = self._changes_for(named or {}, inputs)
        if torch.compiler.is_compiling() or self.graph_module is None:
            return self._run([*inputs, *more], *changes)[0][:, slice(None) if keep is None else keep]
        if with_documents_apart not in changes and mask.all():
            changes.append(without_padding)
        if keep is not None:
            changes, more = [*changes, with_chosen_positions], [*more, keep]
        return self._run([*inputs, *more], *changes)[0]

    def _language_forward(self, limits: LanguageModel, named: dict[str, Any]) -> Any:
        for name, value in named.items():
            is_off = value is False and (name == "use_cache" or name.startswith("output_"))
            if not (name in _LANGUAGE_ARGUMENTS or is_off or (value is None and name not in self._signature.defaulted)):
                raise NotCapturedError(
                    f"The argument {name!r} is not supported: forward takes {', '.join(_LANGUAGE_ARGUMENTS)}. For a KV "
                    "cache, use generate."
                )
        ids, mask, positions, _, labels, keep, return_dict = map(named.get, _LANGUAGE_ARGUMENTS)
        if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
            found = f"shape {list(ids.shape)}" if isinstance(ids, Tensor) else f"a {type(ids).__name__}"
            raise QCompileError(f"input_ids must be a tensor of token ids [batch, length], and not empty; got {found}.")
        for name in _TENSORS:
            if not isinstance(named.get(name), Tensor | None):
                raise QCompileError(
                    f"{name} must be a tensor shaped like input_ids, not a {type(named[name]).__name__}."
                )
        ids, mask, positions = limits.inputs(ids, mask, positions)
        keep = keep if isinstance(keep, Tensor) else slice(-keep, None) if keep else None
        if labels is None:
            loss, logits = None, self._logits(ids, mask, positions, named, keep)
        else:
            limits.require(Case.LABELS)
            if labels.shape != ids.shape:
                raise QCompileError(f"labels has shape {list(labels.shape)}, but input_ids has {list(ids.shape)}.")
            loss = limits.loss(logits := self._logits(ids, mask, positions, named), labels)
            logits = logits if keep is None else logits[:, keep]
        if return_dict is False:
            return (logits,) if loss is None else (loss, logits)
        from transformers.modeling_outputs import CausalLMOutputWithPast

        return CausalLMOutputWithPast(loss=loss, logits=logits)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Continue prompts, with the arguments and the result of transformers' `generate`."""
        return generate(self._decoder, self._generation_defaults(), *args, **kwargs)

    @cached_property
    def _decoder(self) -> Decoder:
        if (limits := self._signature.language_model) is None:
            raise QCompileError(
                "generate needs a causal language model of transformers, or an encoder-decoder that was compiled "
                "without extra_passes, a target or learned rotations. Call this model directly."
            )
        return self._new_decoder(limits)

    def _new_decoder(self, limits: LanguageModel) -> Decoder:
        try:
            step = derive_step(self._bound)
        except NoStepError as error:
            self._slow("the KV cache", f"{error}, so generate runs the whole sequence for each token")
            return Decoder(limits, self.device, None, lambda batch, capacity: UncachedSession(self._logits))

        def open_session(batch: int, capacity: int) -> Session:
            if self._bound.session and "the native decode step" not in self._slowed:
                try:
                    return self._bound.session(step, batch, capacity)
                except KernelBuildError as error:
                    self._slow("the native decode step", f"{error}, so generate calls each kernel from Python")
            return TorchSession(step, batch, capacity)

        return Decoder(limits, self.device, step, open_session)

    def _slow(self, what: str, why: str) -> None:
        self._slowed[what] = why
        warnings.warn(f"Running without {what}: {why}.", QCompileWarning, stacklevel=2)

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write an artifact for `qcompile.load`. An earlier artifact in `folder` is replaced, and nothing else is."""
        self._save(folder, self._current_assets())

    def _save(self, folder: str | os.PathLike[str], assets: Assets) -> None:
        stored = replace(self._stored, report=replace(self._stored.report, layers=self.report.layers))
        self._ranks.write_once(folder, lambda: artifact.save(stored, assets, folder))

    def export(
        self, folder: str | os.PathLike[str], format: str, *, tensor_parallel: int = 1, allow: str | Iterable[str] = ()
    ) -> None:
        """Write the model for another runtime, exactly or not at all.

        Args:
            folder: a new or empty folder, or for GGUF a new file.
            format: "compressed-tensors", "gptq", "awq", "gguf", "dense", or "aoti" for an AOTInductor package.
            tensor_parallel: check that the model can be split across this many GPUs.
            allow: "g_idx" or "hadamard", to write what some of the format's readers would ignore;
                "no_vocabulary", for a GGUF file that takes only token ids.
        """
        if format == "aoti" and (tensor_parallel != 1 or allow):
            raise QCompileError("The format 'aoti' takes neither tensor_parallel nor allow. Leave them out.")
        with self._exporting(format) as bound:
            if format == "aoti":
                return aoti.export(bound, self._current_assets(), folder)

            Format(format, tensor_parallel).export(bound.program, self._current_assets(), folder, allow)

    def _exporting(self, format: str) -> AbstractContextManager[Bound]:
        return nullcontext(self._bound)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Serves `to`, `cuda` and `half`. Weights stay packed: a device repacks them, and a dtype is the outputs'."""
        wanted = fn(torch.empty(0, dtype=self.dtype, device=self.device))
        if wanted.device != self.device:
            self._move(wanted.device)
        self.dtype = wanted.dtype
        return self

    def _move(self, device: torch.device) -> None:
        (machine := replace(self._bound.machine, device=device)).check()
        self._bind(self._bound.program, machine)

    def __setattr__(self, name: str, value: Any) -> None:
        is_ours = name in (*vars(self), *CompiledModel.__annotations__) or hasattr(type(self), name)
        if not is_ours and name in getattr(vars(self).get("_signature"), "attributes", ()):
            raise QCompileError(
                f"Setting {name} would have no effect: the graph has fixed the value that it had. Set it on the "
                "original, and compile that again."
            )
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """Nothing writes to the weights, so copies share them."""
        twin = object.__new__(type(self))
        for name, value in self.__dict__.items():
            if name != "_decoder":
                twin.__dict__[name] = copy.copy(value) if isinstance(value, dict | set) else value
        return twin

    def __reduce__(self) -> NoReturn:
        raise QCompileError("A compiled model cannot be pickled. Use its save method, and qcompile.load.")
