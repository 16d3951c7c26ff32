"""Find the other ways to write the example's call: arguments that are at their defaults, ignored, or plain numbers.

These trials compare the model with itself. What they find goes into the signature, and the graph stays as it is.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.frontend.calls import call_by_name, forward_parameters, without_cache
from qcompile.frontend.proof.comparison import Comparison
from qcompile.ir.signature import Input, Numbers, Setting, Signature, Structure, flatten

_LEFT_OUT = inspect.Parameter.empty
# The switches of transformers and diffusers that choose what is returned, and the values of each to try.
_SWITCHES = {
    "return_dict": (True, False),
    "use_cache": (True,),
    "output_hidden_states": (False,),
    "output_attentions": (False,),
}
# What tokenizers and processors may put in a batch, and a `forward` with `**kwargs` may accept without naming.
_BATCH_FIELDS = (
    *("attention_mask", "position_ids", "token_type_ids", "special_tokens_mask", "offset_mapping", "length"),
    *("overflow_to_sample_mapping", "pixel_mask"),
)


class WasRead(BaseException):
    """Stops a trial. It is no `Exception`, so that the model's code does not catch it."""


class _Unreadable(Tensor):
    """A tensor that allows nothing but being passed on. A model that finishes with it has not used it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise WasRead


def unreadable(names: Sequence[str]) -> dict[str, Tensor]:
    """Arguments that raise `WasRead` if the model uses them."""
    return {name: torch.empty(0).as_subclass(_Unreadable) for name in names}


def with_other_arguments(signature: Signature, comparison: Comparison, by_position: int) -> Signature:
    """Complete a proved signature. The example passed `by_position` arguments by position."""
    trials = _Trials(signature, comparison, by_position)
    if trials.expected is None:
        return signature
    inputs = tuple(replace(spec, numbers=trials.numbers_for(spec)) for spec in signature.inputs)
    return replace(signature, inputs=inputs, settings=tuple(trials.settings()), ignored=trials.ignored())


class _Trials:
    def __init__(self, signature: Signature, comparison: Comparison, by_position: int) -> None:
        self.signature, self.comparison, self.by_position = signature, comparison, by_position
        self.example: dict[str, Any] = signature.arguments.fill(iter(comparison.example))
        parameters = forward_parameters(comparison.model).values()
        self.takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters)
        self.defaults = {x.name: x.default for x in parameters if x.default is not x.empty}
        self.expected = self._call({})

    def _call(self, changes: dict[str, Any]) -> tuple[Structure, list[Tensor]] | None:
        """The model's result on the example with `changes`, or `None` if it fails or returns an object."""
        model = self.comparison.model
        named = self.signature.arguments.fill(x.clone() for x in self.comparison.example) | changes
        named = {name: x for name, x in named.items() if x is not _LEFT_OUT}
        count = len(list(takewhile(named.__contains__, self.signature.positional[: self.by_position])))
        with suppress(WasRead):
            return self.comparison.expect(lambda: flatten(call_by_name(model, count, named, **without_cache(model))))
        return None

    def _changes_nothing(self, changes: dict[str, Any], others: dict[str, Any] | None = None) -> bool:
        """Whether `changes` leave the result as it is, in the example or in the call that `others` make of it."""
        expected, found = self._call(others) if others else self.expected, self._call((others or {}) | changes)
        return bool(found and expected and found[0] == expected[0] and all(map(_is_same, found[1], expected[1])))

    def settings(self) -> Iterator[Setting]:
        """Try each argument's default, and the switches. Any other value could agree on the example by chance."""
        defaults = {name: x for name, x in self.defaults.items() if x is not None and _plain(x)}
        defaults = {name: x for name, x in defaults.items() if name not in (*_SWITCHES, *self.example)}
        for name in passing(list(defaults), lambda names: self._changes_nothing({x: defaults[x] for x in names})):
            yield Setting(name, _plain(defaults[name]))
        for name, value in self.example.items():
            is_default = value is not None and _plain(value) and _plain(value) == _plain(self.defaults.get(name))
            if is_default or (name in _SWITCHES and _plain(value)):
                yield from self._setting(name, _LEFT_OUT)
        for name in (name for name in _SWITCHES if self.takes_any or name in (*self.defaults, *self.example)):
            for value in (value for value in _SWITCHES[name] if value is not self.example.get(name)):
                yield from self._setting(name, value)

    def _setting(self, name: str, value: object) -> Iterator[Setting]:
        """Yield the setting, if every tensor of its result is an output of the graph."""
        assert self.expected
        if (found := self._call({name: value})) is None:
            return
        (result, tensors), (own, outputs) = found, self.expected
        setting = Setting(name, None if value is _LEFT_OUT else _plain(value))
        if result == own and all(map(_is_same, tensors, outputs)):
            yield setting
            return
        places = [next((place for place, y in enumerate(outputs) if _is_same(x, y)), -1) for x in tensors]
        if len(tensors) == len(outputs) and all(map(_is_same, tensors, outputs)):  # two of them may be equal by chance
            places = list(range(len(outputs)))
        if -1 not in places:
            yield replace(setting, result=result, outputs=tuple(places))

    def ignored(self) -> tuple[str, ...]:
        """The arguments in which the model never reads a tensor, whether or not its optional inputs are given."""

        def are_unread(names: Sequence[str], others: dict[str, Any] | None = None) -> bool:
            return self._changes_nothing(unreadable(names), others)

        served = (*self.example, *_SWITCHES, *["token_type_ids"] * (self.signature.token_types is not None))
        named = [name for name, default in self.defaults.items() if default is None and name not in served]
        unnamed = [name for name in _BATCH_FIELDS if self.takes_any and name not in (*served, *self.defaults)]
        found = [name for name in named if are_unread([name])] + passing(unnamed, are_unread)
        optional = {spec.name: _LEFT_OUT for spec in self.signature.inputs if spec.default is not None}
        if optional:
            found = passing(found, lambda names: are_unread(names, optional))
        return tuple(found) if len(found) < 2 or (are_unread(found) and are_unread(found, optional)) else ()

    def numbers_for(self, spec: Input) -> Numbers | None:
        """What may stand for an input with no axes, such as a time step. Some models drop a Python float's fraction."""
        x = self.example[spec.name]
        if not isinstance(x, Tensor) or x.ndim or spec.dtype not in (torch.int64, torch.float32, torch.float64):
            return None

        def are_alike(tensor: Tensor, *forms: object) -> bool:
            expected = self._call({spec.name: tensor})
            results = [y for form in forms if (y := self._call({spec.name: form}))]
            return bool(expected and results and all(self.comparison.agree(y[1], expected[1]) for y in results))

        whole = x.long().to(x.dtype)
        if not are_alike(whole, whole.item(), int(whole), whole.long()):
            return None
        return Numbers.ANY if x.is_floating_point() and are_alike(whole + 0.75, whole.item() + 0.75) else Numbers.WHOLE


def passing(names: list[str], passes: Callable[[Sequence[str]], bool]) -> list[str]:
    """The names that pass a trial. They are tried together first, which usually takes one call."""
    return names if not names or passes(names) else [name for name in names if len(names) > 1 and passes([name])]


def _plain(value: object) -> Structure | None:
    """The structure of a value that holds no tensor and no object, or else `None`."""
    with suppress(QCompileError):
        structure, tensors = flatten(value)
        return None if tensors else structure
    return None


def _is_same(x: Tensor, y: Tensor) -> bool:
    return (x.shape, x.dtype) == (y.shape, y.dtype) and bool(((x == y) | (x.isnan() & y.isnan())).all())
