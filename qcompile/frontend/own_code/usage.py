"""Run a model's own code, and record how it calls each module and what it does with each weight."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from qcompile.errors import QCompileError
from qcompile.frontend.calls import named_arguments, on_example
from qcompile.frontend.example import Call
from qcompile.frontend.own_code.copies import copy_with, eager_mode, filled_copy
from qcompile.frontend.own_code.proxy import ProxyWeight, WeightOps
from qcompile.frontend.state import device_of, tensors_of
from qcompile.ir.interpreter import Placement
from qcompile.ir.patches import Patches
from qcompile.ir.program import Constant

_RANKINGS = ("topk", "sort", "argsort", "argmax", "multinomial", "max")
_EXAMPLE_ROWS = 32


def is_matrix(constant: Constant) -> bool:
    """Whether a constant is a float matrix, or a stack of them, with any elements."""
    return constant.type.dtype.is_floating_point and len(constant.type.shape) in (2, 3) and constant.numel > 0


def is_weight(constant: Constant) -> bool:
    """Whether a constant is such a matrix or stack, or has the shape of a convolution's weight."""
    return constant.type.dtype.is_floating_point and 2 <= len(constant.type.shape) <= 5 and constant.numel > 0


def copy_with_proxies(
    template: nn.Module, constants: Mapping[str, Constant], ops: Mapping[Constant, WeightOps], placement: Placement
) -> nn.Module:
    """Copy a template, with a proxy for each constant in `ops` and a copy of each other tensor."""
    made = {
        x: ProxyWeight(ops[x], x.type.shape, placement.dtype(x.type.dtype), placement.device)
        if x in ops
        else placement(x.stored())
        for x in dict.fromkeys(constants.values())
    }
    return filled_copy(template, {name: made[constant] for name, constant in constants.items()}, placement)


class FirstUse(NamedTuple):
    example: Tensor  # some of the inputs that the weight was given
    module: str = ""  # the module that was running
    is_transposed: bool = False


@dataclass
class Usage:
    calls: dict[str, Call] = field(default_factory=dict)  # each module's first call
    products: dict[Constant, FirstUse] = field(default_factory=dict)  # in the order of their first use
    lookups: dict[Constant, FirstUse] = field(default_factory=dict)
    convolutions: dict[Constant, FirstUse] = field(default_factory=dict)  # dense ones, with patches for an example
    others: dict[Constant, str] = field(default_factory=dict)  # an op that is no product or lookup, and read it
    written: dict[Constant, str] = field(default_factory=dict)  # an op that wrote to it
    changed: set[Constant] = field(default_factory=set)  # the tensors that were written to, or differ after the run
    routers: set[Constant] = field(default_factory=set)
    unreached: set[Constant] = field(default_factory=set)  # whose products were seen only on made-up inputs
    last: Constant | None = None  # the weight of the last product


def record_usage(
    template: nn.Module,
    constants: Mapping[str, Constant],
    parameters: set[Constant],
    call: Call,
    others: Iterable[Call] = (),
) -> Usage:
    """Run a copy of the model on `call`, with a recording proxy for each matrix among `parameters`.

    While some of those are unused, it also runs the `others`, which may take other branches.
    """
    usage, running, placement = Usage(), [""], Placement(device_of(template), ())
    matrices = {x: _Recording(x, usage, running, placement) for x in parameters if is_weight(x)}
    with eager_mode():
        model = copy_with_proxies(template, constants, matrices, placement)

    def enter(name: str, args: Any, kwargs: Any) -> None:
        running.append(name)
        if name not in usage.calls:
            usage.calls[name] = Call(*copied((args, kwargs)))

    def run(call: Call) -> None:
        args, kwargs = copied((call.args, call.kwargs))
        with on_example(named_arguments(model, args, kwargs)), _Routing(usage):
            model(*args, **kwargs)

    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
            continue
        module.register_forward_pre_hook(lambda _, args, kwargs, name=name: enter(name, args, kwargs), with_kwargs=True)  # type: ignore[misc]
        module.register_forward_hook(lambda *_: running.__delitem__(-1), always_call=True)
    with eager_mode():
        if not call.is_unknown:
            run(call)
        last = usage.last
        for other in others:
            if matrices.keys() <= {*usage.products, *usage.lookups, *usage.others}:
                break
            with contextlib.suppress(QCompileError):  # calibration completes a sample, or refuses it
                run(other)
        calls, reached = dict(usage.calls), set(usage.products)
        own = {constants[name]: x for name, x in tensors_of(model).items() if name in constants}
        usage.changed = {x for x in own.keys() - matrices.keys() if not torch.equal(own[x], placement(x.stored()))}
        usage.changed |= usage.written.keys()
        for name, module in model.named_modules():
            if name not in calls and not next(module.children(), None):
                _try_alone(module)
    usage.calls, usage.last, usage.unreached = calls, last, usage.products.keys() - reached
    return usage


def products_alone(model: nn.Module, constants: Mapping[str, Constant], weights: set[Constant]) -> Usage:
    """Record what the layers that hold `weights` do with them, each on made-up inputs. No weight is read."""
    usage, placement = Usage(), Placement(device_of(model), ())
    for path, module in model.named_modules():
        own = {name: constants.get(f"{path}.{name}") for name, _ in module.named_parameters(recurse=False)}
        matrices = {name: x for name, x in own.items() if x in weights and is_weight(x)}
        if matrices and not next(module.children(), None):
            ops = {name: _Unread(x, usage, [path], placement) for name, x in matrices.items()}

            def tensor_for(name: str, x: Tensor, ops: Mapping[str, WeightOps] = ops) -> Tensor:
                if name in ops:
                    return ProxyWeight(ops[name], x.shape, x.dtype, placement.device)
                return torch.zeros(x.shape, dtype=x.dtype, device=placement.device)

            with eager_mode():
                _try_alone(copy_with(module, tensor_for))
    usage.unreached = {*usage.products, *usage.convolutions}
    return usage


def copied(value: Any) -> Any:
    """Clone the tensors in plain tuples, lists and dicts. Any other container, such as a cache, is left as it is."""
    if type(value) in (tuple, list):
        return type(value)(map(copied, value))
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return value.clone() if type(value) is Tensor else value


def _try_alone(module: nn.Module) -> None:
    """Call a layer that the example did not run, on made-up inputs, to see what it does with its weight."""
    for weight in (x for x in module.parameters() if isinstance(x, ProxyWeight) and x.ndim != 3):
        picture = (2, weight.shape[1], *(2 * size + 1 for size in weight.shape[2:]))  # for a convolution
        shapes = [picture] if weight.ndim > 3 else [(2, width) for width in weight.shape[::-1]]
        rows = [torch.ones(shape, dtype=weight.dtype, device=weight.device) for shape in shapes]
        for x in (*rows, torch.zeros(2, dtype=torch.int64, device=weight.device)):
            with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError, AssertionError):
                module(x)
                return


@dataclass(eq=False)
class _Recording(WeightOps):
    """Computes in float, and records each kind of use in `usage`."""

    weight: Constant
    usage: Usage
    running: list[str]  # the stack of modules that have been called
    placement: Placement
    own: Tensor | None = None  # a copy of the weight, once the code writes to it

    def dense(self, op: object = None) -> Tensor:
        if op is not None:
            self.usage.others.setdefault(self.weight, str(op))
        return self.placement(self.weight.load()) if self.own is None else self.own

    def product(self, x: Tensor, is_transposed: bool, expert: int | None) -> Tensor:
        y, rows = super().product(x, is_transposed, expert), x.reshape(-1, x.shape[-1])[:_EXAMPLE_ROWS]
        rows = rows.clone() if len(rows) else x.new_ones(2, x.shape[-1])
        self.usage.products.setdefault(self.weight, FirstUse(rows, self.running[-1], is_transposed))
        self.usage.last = self.weight
        return y

    def lookup(self, ids: Tensor) -> Tensor:
        y = super().lookup(ids)
        self.usage.lookups.setdefault(self.weight, FirstUse(ids.flatten()[:_EXAMPLE_ROWS].long(), self.running[-1]))
        return y

    def convolve(self, x: Tensor, patches: Patches) -> None:
        if x.numel() and self.weight not in self.usage.convolutions:
            rows = patches.sample(x, _EXAMPLE_ROWS).flatten(0, -2).clone()
            self.usage.convolutions[self.weight] = FirstUse(rows, self.running[-1])

    def written(self, op: object) -> Tensor:
        if self.own is None:
            self.usage.written[self.weight], self.own = str(op), self.dense().clone()
        return self.own


class _Unread(_Recording):
    """Records as if the weight were all zeros."""

    def dense(self, op: object = None) -> Tensor:
        if op is not None:
            self.usage.others.setdefault(self.weight, str(op))
        return torch.zeros((), dtype=self.weight.type.dtype, device=self.placement.device).expand(
            self.weight.type.shape
        )


class _Routing(TorchFunctionMode):
    """Finds routers: weights whose product narrows its input and is then ranked, with more products to follow."""

    def __init__(self, usage: Usage) -> None:
        super().__init__()
        self._usage, self._sources, self._ranked = usage, WeakIdKeyDictionary(), set[Constant]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, result = self._usage.last, func(*args, **kwargs or {})
        tensors = [x for x in args if type(x) is Tensor and x.ndim]
        if (weight := self._usage.last) is not before:
            self._usage.routers |= self._ranked
            if type(result) is Tensor and any(result.shape[-1:] < x.shape[-1:] for x in tensors):
                self._sources[result] = weight
            return result
        for x in (x for x in tensors if x in self._sources):
            if getattr(func, "__name__", "") in _RANKINGS and (len(args) > 1 or kwargs):  # along an axis
                self._ranked.add(self._sources[x])
            elif type(result) is Tensor and result.shape[-1:] == x.shape[-1:]:
                self._sources[result] = self._sources[x]
        return result
