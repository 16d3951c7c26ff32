"""The proof for a causal language model: padding, positions, packed documents, token types, the loss and `generate`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from qcompile.frontend.attributes import package_of
from qcompile.frontend.calls import call_on_tokens, example_tokens, forward_parameters, has_custom_generate
from qcompile.frontend.capture import Captured, capture_empty_language_model
from qcompile.frontend.media import takes_media, token_types_among
from qcompile.frontend.proof.comparison import Comparison, comparing, disagreement
from qcompile.frontend.proof.conventions import (
    document_convention,
    padding_id_of,
    position_conventions,
    token_type_convention,
)
from qcompile.frontend.proof.sizes import SizeTrials
from qcompile.ir.language import TOKEN_INPUTS, Case, Documents, LanguageModel, TokenTypes
from qcompile.ir.phases import end_of_phases
from qcompile.ir.program import Program, shape_of
from qcompile.ir.signature import flatten

_NEW_TOKENS = 3
_LOSS_TOLERANCE = 1e-5


def proved_language_model(model: Any) -> Captured:
    """Capture a causal language model and prove it. The result has no example, which would need the weights."""
    program = capture_empty_language_model(model)
    return Captured(program, [], [], prove_language_model(model, program))


def prove_language_model(model: Any, program: Program, refusals: list[str] | None = None) -> tuple[str, ...]:
    """Run the trials on a newly captured program, complete its signature from them, and return its gaps.

    The calls on which the model itself fails are noted in `refusals`.
    """

    def original(inputs: Sequence[Tensor]) -> list[Tensor]:
        return [call_on_tokens(model, dict(zip(TOKEN_INPUTS, inputs, strict=True)), use_cache=False).logits]

    with comparing(model, program, original, example_tokens(model)) as comparison:
        return _Trials(program, comparison if refusals is None else replace(comparison, refusals=refusals)).run()


class _Trials:
    """The calls to try, on the example's tokens and on a padded copy of them."""

    def __init__(self, program: Program, comparison: Comparison) -> None:
        self.program, self.comparison = program, comparison
        self.model: Any = comparison.model
        self.ids, self.ones, self.arange = comparison.example
        self._mask = self.ones.clone()  # padding on the left, and in the second row a hole and padding on the right
        third = self.ids.shape[1] // 3
        self._mask[0, :third] = self._mask[1, third : 2 * third : 2] = 0
        self._mask[1, self.ids.shape[1] - third // 2 :] = 0
        self._padded = self.ids.where(self._mask.bool(), padding_id_of(self.model) or 0)

    def run(self) -> tuple[str, ...]:
        limits = self.program.signature.language_model
        assert limits is not None
        self._given_positions(limits)
        sizes = SizeTrials(self.program, self.comparison, True, {1: limits.context} if limits.context else {})
        gaps = sizes.run()
        limits = self._with_no_mask(self._with_no_positions(limits))
        counts_padding = self._generate_counts_padding()
        longest_text = 0 if counts_padding is None else self._longest_text(sizes)
        limits = replace(limits, longest_text=longest_text, counts_padding=bool(counts_padding))
        if end := end_of_phases(self.comparison.program.graph):  # the model's own code goes on from there
            longest, context = limits.longest_text, limits.context if (limits.context or 0) > end else None
            limits = replace(limits, context=context, longest_text=end if longest is None else min(longest, end))
        documents, types = self._documents(), self._token_types()
        limits = replace(limits, zero_inputs=self._zero_inputs())
        signature = replace(self.program.signature, language_model=limits, documents=documents, token_types=types)
        self.program.signature = signature

        gaps += [case.value for case in Case if case in limits.uncaptured]
        gaps += ["packed documents"] * (documents is None)
        if types is None and "token_type_ids" in forward_parameters(self.model) and not limits.zero_inputs:
            gaps.append("a call with token_type_ids")
        return *gaps, *["generate"] * (limits.longest_text is not None)

    def _call(self, ids: Tensor, mask: Tensor | None, positions: Tensor | None, **settings: Any) -> Any:
        given = zip(TOKEN_INPUTS, (ids, mask, positions), strict=True)
        tokens = {name: x.clone() for name, x in given if x is not None}
        return self.comparison.expect(call_on_tokens, self.model, tokens, **settings)

    def _matches(self, expected: Any, inputs: Sequence[Tensor], variant: Any = None) -> bool:
        """Whether the graph gives the `expected` logits. Those of padding vary with the attention, and are ignored."""
        actual, real = self.comparison.run(inputs, variant), inputs[1].bool()
        if actual is None or actual[0].shape != expected.logits.shape:
            return False
        if actual[0].shape[:2] != real.shape:
            return self.comparison.agree(actual, [expected.logits])
        return self.comparison.agree([actual[0][real.cpu()]], [expected.logits[real]])

    def _given_positions(self, limits: LanguageModel) -> None:
        """Try explicit positions: near the end of the context in one row, and restarting in the other."""
        length = self.ids.shape[1]
        shifted = self.arange[0] + max(0, (limits.context or 100) - length)
        for positions in (torch.stack([shifted, self.arange[1] % 5]), self.arange):
            if expected := self._call(self._padded, self._mask, positions, use_cache=False):
                if not self._matches(expected, [self._padded, self._mask, positions]):
                    raise disagreement(self.model, "with padding and position_ids")
                return

    def _with_no_positions(self, limits: LanguageModel) -> LanguageModel:
        """Find the model's default positions. The same call also checks its loss and its other outputs."""
        labels = self._padded.where(self._mask.bool(), -100)
        labelled = self._call(self._padded, self._mask, None, labels=labels.clone())
        if not (expected := self._call(self._padded, self._mask, None)):
            return limits
        ways = (replace(limits, positions=way) for way in position_conventions(self.model))
        found = next((x for x in ways if self._matches(expected, x.inputs(self._padded, self._mask, None))), None)
        limits = found or _with_gap(limits, Case.NO_POSITIONS)
        is_extended = package_of(type(expected)) != "transformers" or getattr(expected, "loss", None) is not None
        structure, tensors = flatten(expected, skip_objects=True)
        if is_extended and len(tensors) > 1:
            limits = _with_gap(limits, Case.FORWARD)
        if any(getattr(self.model.config, f"output_{name}", None) is True for name in structure.keys):
            limits = _with_gap(limits, Case.EXTRAS)
        if expected.logits.shape[:2] != labels.shape:
            return _with_gap(limits, Case.LABELS)
        if not labelled or getattr(labelled, "loss", None) is None:
            return limits
        for shift in (1, 0):
            loss = replace(limits, label_shift=shift).loss(expected.logits, labels)
            room = max(_LOSS_TOLERANCE, torch.finfo(expected.logits.dtype).eps * 4)
            if loss.shape == labelled.loss.shape and loss.isclose(labelled.loss.float(), room, equal_nan=True):
                return replace(limits, label_shift=shift)
        return _with_gap(limits, Case.LABELS)

    def _with_no_mask(self, limits: LanguageModel) -> LanguageModel:
        """Try a call with no mask, since some models derive one from the ids."""
        positions = self.arange if Case.NO_POSITIONS in limits.uncaptured else None
        if not (expected := self._call(self._padded, None, positions)):
            return limits
        inputs = replace(limits, uncaptured=frozenset()).inputs(self._padded, None, positions)
        return limits if self._matches(expected, inputs) else _with_gap(limits, Case.NO_MASK)

    def _documents(self) -> Documents | None:
        restarting, skipping = self.arange[0] % 5, self.arange[1] + 3 * (self.arange[1] > 3)
        positions = torch.stack([restarting, skipping]).clamp(max=self.arange.max())
        inputs, expect = [self.ids, self.ones, positions], partial(self._call, self.ids, None, positions)
        return document_convention(expect, lambda expected, variant: self._matches(expected, inputs, variant))

    def _token_types(self) -> TokenTypes | None:
        def matches(expected: Any, types: Tensor, variant: Any) -> bool:
            return self._matches(expected, [*self.comparison.example, types], variant)

        expect = partial(self._call, *self.comparison.example, use_cache=False)
        return token_type_convention(self.model, self.comparison.program, self.ids, expect, matches)

    def _zero_inputs(self) -> tuple[str, ...]:
        """The token types that a model of pictures or sound takes, if zeros in them all are the same as none."""
        names = token_types_among(forward_parameters(self.model)) if takes_media(self.model) else []
        zeros = {name: torch.zeros_like(self.ids) for name in names}
        expected = names and self._call(self._padded, self._mask, self.arange, use_cache=False, **zeros)
        return tuple(names) if expected and self._matches(expected, [self._padded, self._mask, self.arange]) else ()

    def _longest_text(self, sizes: SizeTrials) -> int | None:
        """The longest text on which the graph generates what the model does with its cache. `None` is no limit."""
        if not sizes.gaps:
            return None
        length, axis = shape_of(self.program.inputs[0])[1], self.program.signature.inputs[0].shape[1]
        high = getattr(axis, "high", None) or 0
        return high if all(gap.get(length, 0) > high for gap in sizes.gaps) else 0

    def _generate_counts_padding(self) -> bool | None:
        """Whether the positions in the model's `generate` count padding. `None` if the graph differs either way."""
        if has_custom_generate(self.model):
            return None
        length = self.ids.shape[1] - _NEW_TOKENS
        mask = self.ones[:, :length].clone()
        mask[0, : length // 3] = 0
        settings = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "cache_implementation": None}
        settings |= {"eos_token_id": None, "pad_token_id": 0, "stop_strings": None, "max_new_tokens": _NEW_TOKENS}
        settings |= {"return_dict_in_generate": True, "output_logits": True}
        ids = self.ids[:, :length].where(mask.bool(), padding_id_of(self.model) or 0)
        result = self.comparison.expect(self.model.generate, input_ids=ids, attention_mask=mask.clone(), **settings)
        if result is None:
            return False
        if not getattr(result, "logits", None) or result.sequences.shape != (2, length + len(result.logits)):
            return None

        def agrees(step: int, counts_padding: bool) -> bool:
            seen = torch.cat([mask, self.ones[:, :step]], 1)
            positions = ((seen | counts_padding).cumsum(1) - 1) * seen
            actual = self.comparison.run([result.sequences[:, : length + step], seen, positions])
            return self.comparison.agree(actual and [actual[0][:, -1]], [result.logits[step]])

        return next((way for way in (False, True) if all(agrees(x, way) for x in {0, len(result.logits) - 1})), None)


def _with_gap(limits: LanguageModel, case: Case) -> LanguageModel:
    return replace(limits, uncaptured=limits.uncaptured | {case})
