"""An engine runs a model's graph: it checks a call's arguments, picks a variant of the graph, and shapes the result."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from qcompile.errors import KernelBuildError, NotCapturedError, QCompileError
from qcompile.ir.language import TOKEN_INPUTS, Case, LanguageModel, TokenTypes
from qcompile.ir.program import type_of
from qcompile.ir.signature import Signature
from qcompile.ir.variants import Change, with_chosen_positions, with_documents_apart, with_token_types, without_padding
from qcompile.runtime.bind import Bound, Kernels
from qcompile.runtime.cpu import NativeSession
from qcompile.runtime.cpu.kernel import CppKernel
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.past import CACHE_NAMES, cache_among, cache_class, cache_name, continued_text, is_ours
from qcompile.runtime.session import Session, Tokens
from qcompile.runtime.slowdowns import Slowdowns
from qcompile.runtime.step import NoStepError, derive_step
from qcompile.runtime.step_graph import Step
from qcompile.runtime.text_sessions import PhasedSession, UncachedSession
from qcompile.system.libraries import new_output
from qcompile.system.torch_private import generate_lazy_code

if TYPE_CHECKING:
    from qcompile.runtime.encoder_decoder.halves import Halves
    from qcompile.runtime.encoder_decoder.text import Decoding

_TENSORS = (*TOKEN_INPUTS, "token_type_ids", "labels")
_LANGUAGE_ARGUMENTS = (*_TENSORS, "logits_to_keep", "return_dict", "use_cache")


@dataclass(eq=False)
class Engine(ABC):
    """The base class of engines. A subclass runs the graph itself, and supplies the decoder for `generate`."""

    signature: Signature
    dtype: torch.dtype  # the model's own
    output_dtypes: Sequence[torch.dtype]
    device: torch.device
    module: fx.GraphModule | None  # None where the graph cannot be changed
    slowed: Slowdowns = field(default_factory=Slowdowns)
    skips_padding: bool = False  # attention pays nothing for a mask, so a call need not wait to read it

    @abstractmethod
    def _run_graph(self, inputs: list[Any], changes: Sequence[Change]) -> list[Tensor]: ...

    @abstractmethod
    def _new_decoder(self, limits: LanguageModel) -> Decoder: ...

    def why_no_step(self) -> str | None:
        """What makes `decoder` run the whole sequence for each token, if anything does."""
        return None

    @cached_property
    def decoder(self) -> Decoder:
        if (limits := self.signature.language_model) is None:
            raise QCompileError(
                "generate needs a causal language model of transformers, or an encoder-decoder that was compiled "
                "without extra_passes, a target or learned rotations. Call this model directly."
            )
        return self._new_decoder(limits)

    def call(self, named: dict[str, Any], dtype: torch.dtype, *, has_config: bool, caches: bool) -> Any:
        """Run a call whose arguments are all `named`, and give float results in `dtype`.

        `has_config` says that it is a model of transformers, and `caches` is its config's `use_cache`.
        """
        signature = self.signature
        settings = named if caches or named.get("use_cache") is not None else {**named, "use_cache": False}
        if signature.language_model:
            return self._language_call(signature.language_model, settings, dtype)
        is_uncached = named.get("use_cache") is False and has_config  # as at capture
        served = {"use_cache": is_uncached, "token_type_ids": signature.token_types is not None}
        given = {name: x for name, x in named.items() if name in signature.arguments.keys or not served.get(name)}
        inputs = signature.bind((), given)
        changes, more = self._changes_for(settings, inputs)
        try:
            return signature.result_for(given, self._run([*inputs, *more], changes, dtype))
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
    def _run(self, inputs: list[Any], changes: Sequence[Change], dtype: torch.dtype) -> list[Tensor]:
        with torch.autocast(self.device.type, enabled=False):  # each kernel is built for one dtype
            outputs = [y.contiguous() for y in self._run_graph(inputs, changes)]
        return [y.to(dtype if own == self.dtype else own) for y, own in zip(outputs, self.output_dtypes, strict=True)]

    def _changes_for(self, named: Mapping[str, Any], inputs: list[Tensor]) -> tuple[list[Change], list[Any]]:
        """The changes that a call needs made to the graph, and the inputs that they add."""
        signature, types = self.signature, named.get("token_type_ids")
        changes: list[Change] = [with_documents_apart] if signature.separates(named) else []
        if types is None or "token_type_ids" in signature.arguments.keys or signature.token_types == TokenTypes():
            return changes, []
        if signature.token_types is None:
            if "token_type_ids" in signature.ignored:
                return changes, []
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
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Compute the logits at `keep`, on the variant of the graph that does least for the `named` arguments."""
        inputs, dtype = self.signature.checked([ids, mask, positions]), dtype or self.dtype
        changes, more = self._changes_for(named or {}, inputs)
        if torch.compiler.is_compiling() or self.module is None:
            return self._run([*inputs, *more], changes, dtype)[0][:, slice(None) if keep is None else keep]
        if not self.skips_padding and with_documents_apart not in changes and mask.all():
            changes.append(without_padding)
        if keep is not None:
            changes, more = [*changes, with_chosen_positions], [*more, keep]
        return self._run([*inputs, *more], changes, dtype)[0]

    def _language_call(self, limits: LanguageModel, named: dict[str, Any], dtype: torch.dtype) -> Any:
        for name, value in named.items():
            is_off = value is False and name.startswith("output_")
            is_unset = value is None and name not in self.signature.defaulted
            if not (name in (*_LANGUAGE_ARGUMENTS, *CACHE_NAMES, "cache_position") or is_off or is_unset):
                raise NotCapturedError(
                    f"The argument {name!r} is not supported: forward takes {', '.join(_LANGUAGE_ARGUMENTS)} and "
                    "past_key_values."
                )
        ids, mask, positions, _, labels, keep, return_dict, use_cache = map(named.get, _LANGUAGE_ARGUMENTS)
        if not isinstance(ids, Tensor) or ids.ndim != 2 or not ids.numel():
            found = f"shape {list(ids.shape)}" if isinstance(ids, Tensor) else f"a {type(ids).__name__}"
            raise QCompileError(f"input_ids must be a tensor of token ids [batch, length], and not empty; got {found}.")
        for name in _TENSORS:
            if not isinstance(named.get(name), Tensor | None):
                raise QCompileError(
                    f"{name} must be a tensor shaped like input_ids, not a {type(named[name]).__name__}."
                )
        keep = keep if isinstance(keep, Tensor) else slice(-keep, None) if keep else None
        if labels is not None:
            limits.require(Case.LABELS)
            if labels.shape != ids.shape:
                raise QCompileError(f"labels has shape {list(labels.shape)}, but input_ids has {list(ids.shape)}.")
        wanted, cache = keep if labels is None else None, cache_among(named)
        if (slots := named.get("cache_position")) is not None:
            start = cache.get_seq_length() if is_ours(cache) else 0
            if not isinstance(slots, Tensor) or slots.tolist() != list(range(start, start + ids.shape[1])):
                raise NotCapturedError(f"cache_position must count the new tokens from {start}. Leave it out.")
        if cache is not None or use_cache:
            run = self._cached_logits  # a session works through addresses, which Dynamo cannot follow
            logits, cache = (torch.compiler.disable(run) if torch.compiler.is_compiling() else run)(
                limits, named, wanted
            )
            logits = logits.to(dtype if self.output_dtypes[0] == self.dtype else self.output_dtypes[0])
        else:
            inputs = limits.inputs(ids, mask, positions)
            logits = self._logits(inputs[0], inputs[1], inputs[2], named, wanted, dtype)
            if use_cache is None and not torch.compiler.is_exporting() and not self._changes_for(named, inputs)[0]:
                cache = cache_class()(Tokens(inputs[0].long(), inputs[2].long(), inputs[1] != 0))  # run if it is used
        loss = None if labels is None else limits.loss(logits, labels)
        fields = {"loss": loss, "logits": logits if wanted is keep else logits[:, keep]}
        if return_dict is False:
            return tuple(x for x in (*fields.values(), cache) if x is not None)
        from transformers.modeling_outputs import CausalLMOutputWithPast

        outputs = (new_output(self.signature.result.class_name, fields | {name: cache}) for name in CACHE_NAMES)
        own = next((x for x in outputs if x is not None), None)
        return CausalLMOutputWithPast(**fields | {cache_name(): cache}) if own is None else own

    @torch.no_grad()
    def _cached_logits(
        self, limits: LanguageModel, named: Mapping[str, Any], keep: Tensor | slice | None
    ) -> tuple[Tensor, Any]:
        """Run a call's tokens after those of its cache, in a session. Gives the logits at `keep`, and the cache."""
        ids, mask, positions = (named[name].cpu() if named.get(name) is not None else None for name in TOKEN_INPUTS)
        assert ids is not None
        if (given := cache_among(named)) is not None:
            cache_class().require(given)
        past = given.text if is_ours(given) and given else None
        if past and given.pictures and positions is not None:
            positions = positions - given.pictures.shift  # which the cache adds
        text, count = continued_text(limits, past, ids, mask, positions), ids.shape[1]
        if self._changes_for({**named, "position_ids": text.positions}, [ids])[0]:
            raise NotCapturedError("A cache takes neither packed documents nor token_type_ids. Pass use_cache=False.")
        kept = min(count, -keep.start) if isinstance(keep, slice) and keep.start < 0 else count
        cache = cache_class().of(given)
        decoder = (cache.pictures and self.decoder.first_phase) or self.decoder
        with torch.autocast(self.device.type, enabled=False):
            logits = cache.resume(decoder, text, text.ids.shape[1], kept).unflatten(0, (len(ids), kept))
        return logits if keep is None else logits[:, keep], cache


class KernelEngine(Engine):
    """Runs a program that is bound to generated kernels."""

    def __init__(self, bound: Bound) -> None:
        program, self.bound = bound.program, bound
        dtypes = [type_of(node).dtype for node in program.outputs]
        super().__init__(program.signature, program.dtype, dtypes, bound.machine.device, bound.module)
        self.skips_padding = bound.machine.generator is Kernels.TRITON and bound.forward is not bound.module
        self._step_at = cache(partial(derive_step, bound))

    def _run_graph(self, inputs: list[Any], changes: Sequence[Change]) -> list[Tensor]:
        if torch.compiler.is_compiling():
            generate_lazy_code()
        module = self.bound.variant(*changes) if changes else self.bound.forward
        return list(module(*map(self.bound.placement, inputs)))

    def why_no_step(self) -> str | None:
        try:
            self._step_at(0)
        except NoStepError as error:
            return str(error)
        return None

    def _new_decoder(self, limits: LanguageModel) -> Decoder:
        kernels = (call.kernel for call in self.bound.kernel_calls.values())
        isa = next((kernel.library.isa for kernel in kernels if isinstance(kernel, CppKernel)), None)
        decoder_of = partial(Decoder, limits, self.device, isa=isa)
        if why := self.why_no_step():
            self.slowed.warn("the KV cache", f"{why}, so generate runs the whole sequence for each token")
            return decoder_of(lambda _: UncachedSession(self._logits, self.device))
        step = self._step_at(0)
        decoder = decoder_of(partial(self._open_session, step), step)
        if step.end_position is None:
            return decoder

        def phased(positions: int) -> Session:
            return PhasedSession(self._step_at, partial(self._open_session, positions=positions))

        return decoder_of(phased, first_phase=decoder)

    def serving(self, model: Any, given: Mapping[str, Any]) -> Any:
        """Wrap the own code of an encoder-decoder for one call of `generate`, whose keywords are `given`."""
        from qcompile.runtime.encoder_decoder.serving import Serving

        return Serving(model, self._halves, lambda: self._decoding, given, self.slowed)

    @cached_property
    def _halves(self) -> "Halves":
        from qcompile.runtime.encoder_decoder.halves import Halves

        return Halves(self.bound)

    @cached_property
    def _decoding(self) -> "Decoding | None":
        from qcompile.runtime.encoder_decoder.step import derive_decoder_step
        from qcompile.runtime.encoder_decoder.text import Decoding

        try:
            decoder = derive_decoder_step(self.bound)
        except NoStepError as error:
            self.slowed.warn("the decode step", f"{error}, so generate runs the decoder's own code")
            return None
        return Decoding(decoder, partial(self._open_session, decoder.step))

    def _open_session(self, step: Step, positions: int) -> Session:
        """Open the back end's own kind of session, or one in plain torch where that cannot run the step."""
        is_plain = self.bound.fallback or "the native decode step" in self.slowed
        kernels = Kernels.REFERENCE if is_plain else self.bound.machine.generator
        try:
            if kernels is Kernels.CPP:
                return NativeSession(step, positions)
            if kernels is Kernels.TRITON:
                from qcompile.runtime.gpu import GraphSession

                return GraphSession(step, self.slowed)
        except KernelBuildError as error:
            self.slowed.warn("the native decode step", f"{error}, so generate calls each kernel from Python")
        from qcompile.runtime.torch_session import TorchSession

        return TorchSession(step)
