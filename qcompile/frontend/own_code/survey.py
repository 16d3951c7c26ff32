"""One run of a model's own code on its example: how each module is called, and what is done with each weight."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from qcompile.frontend.capture import named_arguments, on_example
from qcompile.frontend.example import Call
from qcompile.frontend.own_code.copies import as_written, filled
from qcompile.frontend.own_code.proxy import ProxyWeight, WeightOps
from qcompile.frontend.state import tensors_of
from qcompile.ir.interpreter import Placement, product
from qcompile.ir.program import Constant

_RANKINGS = ("topk", "sort", "argsort", "argmax", "multinomial", "max")
_EXAMPLE_ROWS = 32


def is_matrix(constant: Constant) -> bool:
    """Or a stack of them."""
    return constant.type.dtype.is_floating_point and len(constant.type.shape) in (2, 3) and constant.numel > 0


class InFloat:
    """The uses of a parameter as it came."""

    def __init__(self, value: Callable[[], Tensor]) -> None:
        self._value = value

    def product(self, x: Tensor, is_transposed: bool, expert: int | None) -> Tensor:
        matrix = self._value() if expert is None else self._value()[expert]
        return product(x, (matrix.T if is_transposed else matrix).to(x))

    def lookup(self, ids: Tensor) -> Tensor:
        return torch.embedding(self._value(), ids)

    def dense(self, op: object) -> Tensor:
        return self._value()

    def written(self, op: object) -> Tensor:
        raise unwritable(op)


def unwritable(op: object) -> RuntimeError:
    return RuntimeError(f"{op} writes to a weight, which it did not do on the example")


def running_on(
    template: nn.Module, constants: Mapping[str, Constant], uses: Mapping[Constant, WeightOps], placement: Placement
) -> nn.Module:
    """A copy of the code, with `uses` behind the matrices that it has, and copies of the other tensors."""
    made = {
        x: ProxyWeight(uses[x], x.type.shape, placement.dtype(x.type.dtype), placement.device)
        if x in uses
        else placement(x.stored())
        for x in dict.fromkeys(constants.values())
    }
    return filled(template, {name: made[constant] for name, constant in constants.items()}, placement)


class Use(NamedTuple):
    module: str  # that was running
    example: Tensor  # some of its inputs
    is_transposed: bool = False


@dataclass
class Survey:
    calls: dict[str, Call] = field(default_factory=dict)  # each module's first
    products: dict[Constant, Use] = field(default_factory=dict)  # in the order of their first use
    lookups: dict[Constant, Use] = field(default_factory=dict)
    others: dict[Constant, str] = field(default_factory=dict)  # the op that took the values
    written: dict[Constant, str] = field(default_factory=dict)  # the op that changed them
    changed: set[Constant] = field(default_factory=set)  # those, and any other whose values differ after the run
    routers: set[Constant] = field(default_factory=set)
    last: Constant | None = None  # the last product of the run


def survey(
    template: nn.Module, constants: Mapping[str, Constant], matrices: set[Constant], call: Call, device: torch.device
) -> Survey:
    found, running, placement = Survey(), [""], Placement(device, ())
    uses = {constant: _Noting(constant, found, running, placement) for constant in matrices}
    with as_written():
        model = running_on(template, constants, uses, placement)

    def enter(name: str, args: Any, kwargs: Any) -> None:
        running.append(name)
        if name not in found.calls:
            found.calls[name] = Call(*copied((args, kwargs)))

    for name, module in model.named_modules():
        module.register_forward_pre_hook(lambda _, args, kwargs, name=name: enter(name, args, kwargs), with_kwargs=True)  # type: ignore[misc]
        module.register_forward_hook(lambda *_: running.__delitem__(-1), always_call=True)
    with as_written():
        args, kwargs = copied((call.args, call.kwargs))
        with on_example(named_arguments(model, args, kwargs)), _Routing(found):
            model(*args, **kwargs)
        calls, last = dict(found.calls), found.last
        own = {constants[name]: x for name, x in tensors_of(model).items() if name in constants}
        found.changed = {x for x in own.keys() - matrices if not torch.equal(own[x], placement(x.stored()))}
        found.changed |= found.written.keys()
        for name, module in model.named_modules():
            if name not in calls and not next(module.children(), None):
                _try_alone(module)
    found.calls, found.last = calls, last
    return found


def copied(value: Any) -> Any:
    """Containers are kept as they are, unless they are plain: a cache may be registered as one."""
    if type(value) in (tuple, list):
        return type(value)(map(copied, value))
    if type(value) is dict:
        return {key: copied(item) for key, item in value.items()}
    return value.clone() if type(value) is Tensor else value


def _try_alone(module: nn.Module) -> None:
    """A layer on a branch that the example did not take shows what it does with its weight, given inputs that fit."""
    for weight in (x for x in module.parameters() if isinstance(x, ProxyWeight) and x.ndim == 2):
        rows = [torch.ones(2, width, dtype=weight.dtype, device=weight.device) for width in weight.shape[::-1]]
        for x in (*rows, torch.zeros(2, dtype=torch.int64, device=weight.device)):
            with contextlib.suppress(RuntimeError, TypeError, ValueError, IndexError, AssertionError):
                module(x)
                return


class _Noting(InFloat):
    def __init__(self, constant: Constant, found: Survey, running: list[str], placement: Placement) -> None:
        super().__init__(lambda: placement(constant.load()))
        self.constant, self._found, self._running = constant, found, running

    def product(self, x: Tensor, is_transposed: bool, expert: int | None) -> Tensor:
        y, rows = super().product(x, is_transposed, expert), x.reshape(-1, x.shape[-1])[:_EXAMPLE_ROWS]
        rows = rows.clone() if len(rows) else x.new_ones(2, x.shape[-1])
        self._found.products.setdefault(self.constant, Use(self._running[-1], rows, is_transposed))
        self._found.last = self.constant
        return y

    def lookup(self, ids: Tensor) -> Tensor:
        y = super().lookup(ids)
        self._found.lookups.setdefault(self.constant, Use(self._running[-1], ids.flatten()[:_EXAMPLE_ROWS].long()))
        return y

    def dense(self, op: object) -> Tensor:
        self._found.others.setdefault(self.constant, str(op))
        return super().dense(op)

    def written(self, op: object) -> Tensor:
        if self.constant not in self._found.written:
            self._found.written[self.constant], own = str(op), self._value().clone()
            self._value = lambda: own
        return self._value()


class _Routing(TorchFunctionMode):
    """Follows each narrow product's result. If that is ranked and more products follow, its weight is a router."""

    def __init__(self, found: Survey) -> None:
        super().__init__()
        self._found, self._sources, self._ranked = found, WeakIdKeyDictionary(), set[Constant]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        before, result = self._found.last, func(*args, **kwargs or {})
        tensors = [x for x in args if type(x) is Tensor and x.ndim]
        if (weight := self._found.last) is not before:
            self._found.routers |= self._ranked
            if type(result) is Tensor and any(result.shape[-1:] < x.shape[-1:] for x in tensors):
                self._sources[result] = weight
            return result
        for x in (x for x in tensors if x in self._sources):
            if getattr(func, "__name__", "") in _RANKINGS and (len(args) > 1 or kwargs):  # along an axis
                self._ranked.add(self._sources[x])
            elif type(result) is Tensor and result.shape[-1:] == x.shape[-1:]:
                self._sources[result] = self._sources[x]
        return result
