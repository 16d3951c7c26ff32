"""The proof for a model that is captured on an example: other sizes, masks, integer types and absent arguments."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import torch
from torch import Tensor, nn

from qcompile.frontend.calls import call_by_name, forward_parameters, without_cache
from qcompile.frontend.capture import Captured, CaptureError, capture_module
from qcompile.frontend.proof.arguments import with_other_arguments
from qcompile.frontend.proof.comparison import Comparison, comparing, disagreement
from qcompile.frontend.proof.conventions import (
    document_convention,
    padding_id_of,
    position_conventions,
    token_type_convention,
)
from qcompile.frontend.proof.encoder_decoder import proved_encoder_decoder
from qcompile.frontend.proof.sizes import SizeTrials
from qcompile.ir.language import TOKEN_INPUTS, Documents, Positions, TokenTypes
from qcompile.ir.nodes import is_pointwise
from qcompile.ir.program import Program, is_tensor, type_of
from qcompile.ir.signature import Input, Kind, flatten

_INTEGERS = (torch.int64, torch.uint8, torch.bool)
_NARROW = (torch.uint8, torch.int8, torch.int16)
_LARGEST_BATCH = 3


def proved_module(
    model: nn.Module,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    dynamic_shapes: Any = None,
    *,
    finds_gaps: bool = True,
) -> Captured:
    """Capture a module and prove it. Without `finds_gaps`, calls that the graph refuses anyway are not tried."""

    def proved(captured: Captured) -> Captured:
        program = captured.program
        original = partial(_call_model, model, program, len(args))
        with comparing(model, program, original, _small_batch(program, captured.inputs)) as comparison:
            sizes = SizeTrials(program, comparison, finds_gaps and dynamic_shapes is None).run()
            gaps = (*sizes, *_Trials(program, comparison).run(finds_gaps))
            if finds_gaps:
                program.signature = with_other_arguments(program.signature, comparison, len(args))
            return replace(captured, gaps=gaps)

    captured = capture_module(model, args, kwargs, dynamic_shapes)
    try:
        return proved(captured)
    except CaptureError:
        if dynamic_shapes is not None or not any(1 in x.shape[:2] for x in captured.inputs):
            raise
    return proved(capture_module(model, args, kwargs, enlarge=False))  # the code takes another path at a size of 1


def _small_batch(program: Program, example: Sequence[Tensor]) -> Sequence[Tensor]:
    """The first rows of a large batch, if no condition of the graph's is on its size."""
    batch = next((len(x) for x in example if x.ndim), 0)
    small = [x[:_LARGEST_BATCH] if x.ndim and len(x) == batch else x for x in example]
    batch_sizes = (size for node in program.inputs for size in type_of(node).shape[:1])
    symbols = {symbol for size in batch_sizes for symbol in getattr(size, "free_symbols", ())}
    conditions = (x.meta["condition"] for x in program.graph.nodes if x.meta.get("is_assumed") is False)
    is_free = all(symbols.isdisjoint(condition.free_symbols) for condition in conditions)
    are_data = all(x.is_floating_point() or x.ndim > 1 for x in example)  # and not indices into those rows
    return small if is_free and are_data and program.signature.accepts(small) else example


def _call_model(
    model: nn.Module, program: Program, by_position: int, inputs: Sequence[Tensor], *absent: str, **given: Any
) -> list[Tensor]:
    """Call the model as its user would, without the `absent` arguments. Its cache is off only if it must be."""
    for settings in ({}, without_cache(model)):
        named = program.signature.arguments.fill(x.clone() for x in inputs)
        named = {name: x for name, x in named.items() if name not in absent}
        outputs = flatten(call_by_name(model, by_position, named, **settings | given), skip_objects=True)[1]
        if len(outputs) == len(program.outputs) or settings == without_cache(model):
            break
    return outputs


class _Trials:
    """The calls to try at the example's sizes. What they find goes into the signature of `program`."""

    def __init__(self, program: Program, comparison: Comparison) -> None:
        self.program, self.comparison, self.model = program, comparison, comparison.model
        self._expect = partial(comparison.expect, comparison.original)
        self._masks = self._find_masks(comparison.example)

    def run(self, finds_gaps: bool) -> list[str]:
        example = self.comparison.example
        self._other_values(example)
        gaps = [*self._integer_types(example), *(self._omitted(example) if finds_gaps else ())]
        documents, types = self._documents(example), self._token_types(example)
        halves = proved_encoder_decoder(self.comparison, _padded(example, -1, self._masks)) if finds_gaps else None
        found: dict[str, Any] = {"documents": documents, "token_types": types, "encoder_decoder": halves}
        self.program.signature = replace(self.program.signature, **found)
        return gaps

    def _gives(self, expected: Sequence[Tensor], inputs: Sequence[Tensor], variant: Any = None) -> bool:
        return self.comparison.agree(self.comparison.run(inputs, variant), expected)

    def _find_masks(self, example: Sequence[Tensor]) -> set[int]:
        """The indices of the inputs that are masks. Token types look the same, but a model may fail if they vary."""
        found = {index for index, x in enumerate(example) if _is_mask(x)}
        if len(found) < 2 or self._expect(_padded(example, 1, found)) is not None:
            return found
        return {index for index in found if self._expect(_padded(example, 1, {index}))}

    def _other_values(self, example: Sequence[Tensor]) -> None:
        """Try other padding and other ids, since code may branch on values only when it is not being traced."""
        variations = {
            "with padding on the right": _padded(example, -1, self._masks),
            "with padding on the left": _padded(example, 1, self._masks),
            "with no padding": _padded(example, 0, self._masks),
            "for integers in another order": [x if _is_mask(x) else _rolled(x) for x in example],
        }
        for where, inputs in variations.items():
            expected = None if all(map(torch.equal, inputs, example)) else self._expect(inputs)
            if expected is not None and not self._gives(expected, inputs):
                raise disagreement(self.model, where)

    def _integer_types(self, example: Sequence[Tensor]) -> Iterator[str]:
        """Try other integer dtypes. An input is cast to the example's dtype, unless that would change the result."""
        nodes = filter(is_tensor, self.program.graph.nodes)
        overflowing = {type_of(node).dtype for node in nodes if is_pointwise(node) and len(node.args) > 1} & {*_NARROW}
        for index, x in enumerate(example):
            if x.is_floating_point() or x.is_complex():
                continue
            lossless = (dtype for dtype in _INTEGERS if dtype != x.dtype and torch.equal(x.to(dtype).to(x.dtype), x))
            calls = ([*example[:index], x.to(dtype), *example[index + 1 :]] for dtype in lossless)
            results = (y for inputs in calls if (y := self._expect(inputs)) is not None)
            if x.dtype in overflowing or any(not self._gives(y, example) for y in results):
                self._change_input(index, is_exact=True)
                yield f"another type than {x.dtype} for {self.program.signature.inputs[index].name}"

    def _omitted(self, example: Sequence[Tensor]) -> Iterator[str]:
        """Leave out each optional argument, and look for a default with which the graph matches the model."""
        signature = self.program.signature
        parameters = forward_parameters(self.model)
        given = dict(zip(signature.arguments.keys, signature.arguments.children, strict=True))
        rolled = [x if _is_mask(x) or not index else _rolled(x) for index, x in enumerate(example)]
        padded = _padded(rolled, 1, self._masks)
        if padded and signature.inputs[0].name == "input_ids":  # some models work out a mask from the ids
            padded[0] = padded[0].index_fill(-1, padded[0].new_zeros(1).long(), padding_id_of(self.model) or 0)

        def matches(spec: Input, index: int, inputs: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
            mask = next((x for x, y in zip(inputs, signature.inputs, strict=True) if y.name == "attention_mask"), None)
            filled = spec.default_for(inputs[0], mask).to(inputs[index].dtype)
            return self._gives(expected, [*inputs[:index], filled, *inputs[index + 1 :]])

        for index, spec in enumerate(signature.inputs):
            is_optional = getattr(parameters.get(spec.name), "default", None) is None and "[" not in spec.name
            if not is_optional or given[spec.name].kind is not Kind.TENSOR:
                continue
            varied = self._unpacked(padded, example, [spec.name])
            calls = [(x, y) for x in (varied, example) if (y := self._expect(x, spec.name))]
            for default in self._defaults(spec, padded[index], padded[0]) if calls and index else ():
                if all(matches(replace(spec, default=default), index, *call) for call in calls):
                    self._change_input(index, default=default)
                    break
            else:
                yield from [f"a call with no {spec.name}"] * bool(calls)
        yield from self._omitted_together(padded, example)

    def _unpacked(self, varied: Sequence[Tensor], example: Sequence[Tensor], absent: Sequence[str]) -> list[Tensor]:
        """Restore the example's positions if the mask is absent, or they would be read as packed documents."""
        triples = zip(self.program.signature.inputs, varied, example, strict=True)
        return [own if spec.name == "position_ids" and "attention_mask" in absent else x for spec, x, own in triples]

    def _omitted_together(self, varied: Sequence[Tensor], example: Sequence[Tensor]) -> Iterator[str]:
        """Leave out each pair of optional arguments, and then all, since one default may depend on another."""

        def optional() -> list[int]:
            return [index for index, spec in enumerate(self.program.signature.inputs) if spec.default is not None]

        for group in dict.fromkeys([*combinations(optional(), 2), tuple(optional())]):
            signature, group = self.program.signature, tuple(index for index in group if index in optional())
            absent = [signature.inputs[index].name for index in group]
            inputs = self._unpacked(varied, example, absent)
            if len(absent) < 2 or not (expected := self._expect(inputs, *absent)):
                continue
            named = signature.arguments.fill(iter(inputs)) | dict.fromkeys(absent)
            if not self._gives(expected, signature.tensors((), named)):
                self._change_input(group[-1], default=None)
                yield f"a call with no {absent[-1]}"

    def _documents(self, example: Sequence[Tensor]) -> Documents | None:
        specs = self.program.signature.inputs
        names = tuple(spec.name for spec in specs)
        if "position_ids" not in names or not any(x.name == "attention_mask" and x.default is not None for x in specs):
            return None
        inputs = [
            spec.default_for(example[0]) if spec.name == "attention_mask" else _rolled(x)
            for spec, x in zip(specs, example, strict=True)
        ]

        def matches(expected: Sequence[Tensor], variant: Any) -> bool:
            is_possible = variant is None or names[:3] == TOKEN_INPUTS
            return is_possible and self._gives(expected, inputs, variant)

        return document_convention(partial(self._expect, inputs, "attention_mask"), matches)

    def _token_types(self, example: Sequence[Tensor]) -> TokenTypes | None:
        """Find what the model does with token types, which many tokenizers give whether or not it uses them."""
        names = self.program.signature.arguments.keys
        if names[:1] != ("input_ids",) or "token_type_ids" in names or not hasattr(self.model, "config"):
            return None

        def matches(expected: Sequence[Tensor], types: Tensor, variant: Any) -> bool:
            return self._gives(expected, [*example, types], variant)

        expect = partial(self._expect, example)
        return token_type_convention(self.model, self.comparison.program, example[0], expect, matches)

    def _defaults(self, spec: Input, example: Tensor, first: Tensor) -> Sequence[int | Positions]:
        if example.shape != first.shape[: example.ndim] or spec.dtype.is_complex:
            return ()
        if spec.name == "position_ids" and example.shape == first.shape:
            return position_conventions(self.model)
        return (1, 0) if example.any() else (0, 1)

    def _change_input(self, index: int, **changes: Any) -> None:
        inputs = list(self.program.signature.inputs)
        inputs[index] = replace(inputs[index], **changes)
        self.program.signature = replace(self.program.signature, inputs=tuple(inputs))


def _is_mask(x: Tensor) -> bool:
    """Whether a tensor looks like a padding mask. Token types do too, and are varied in the same way."""
    is_matrix = x.ndim == 2 and x.shape[1] > 1 and not x.is_complex()
    return is_matrix and bool(((x == 0) | (x == 1) | (x == -torch.inf)).all())


def _padded(example: Sequence[Tensor], side: int, masks: Collection[int]) -> list[Tensor]:
    """Pad a third of each mask's first row: at the start if `side` is 1, at the end if -1, and nowhere if 0."""

    def padded(x: Tensor) -> Tensor:
        is_additive = x.is_floating_point() and not (x == 1).any()
        usual = x.flatten().float().median().item()
        result, count = torch.full_like(x, usual), -(-x.shape[1] // 3) * abs(side)
        result[0, :count] = 0 if usual else -torch.inf if is_additive else 1
        return result.flip(1) if side < 0 else result

    return [padded(x) if index in masks else x for index, x in enumerate(example)]


def _rolled(x: Tensor) -> Tensor:
    """Roll rows of integers by half their length, so that positions restart as in packed documents."""
    return x if x.is_floating_point() or x.ndim < 2 else x.roll(x.shape[-1] // 2, -1)
