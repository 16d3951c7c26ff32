"""Run adapters on the linears that a model's own code calls. The updates are in the basis that it sees."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from qcompile.frontend.own_code.copies import copy_with
from qcompile.ir.adapter import LowRank, Replacement, Update


class AdaptedForward:
    """Replaces a linear module's `forward`, and adds the updates to its result as PEFT does."""

    def __init__(self, module: Any, updates: Sequence[Update]) -> None:
        self.own: Callable[..., Tensor] = module.forward
        self._base, place = self.own, (module.weight.device, module.weight.dtype)
        for new in (vars(update) for update in updates if isinstance(update, Replacement)):
            twin = copy_with(module, lambda name, x, new=new: x if new.get(name) is None else new[name].to(*place))  # type: ignore[misc]
            self._base = twin.forward
        low = (update for update in updates if isinstance(update, LowRank))
        self._factors = [(x.down.to(*place), x.offset.to(*place), x.up.to(*place)) for x in low]

    def __deepcopy__(self, memo: dict[int, object]) -> Any:
        return copy.deepcopy(self.own, memo)  # a copy of the module gets its own `forward` back

    def __call__(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        y = self._base(x, *args, **kwargs)
        for down, offset, up in self._factors:
            y = y + F.linear(F.linear(x.to(down.dtype), down, offset), up).to(y.dtype)
        return y


def module_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """The outputs and inputs of each module that PEFT takes for a linear."""
    from transformers.pytorch_utils import Conv1D

    modules = ((name, x) for name, x in model.named_modules() if isinstance(x, nn.Linear | Conv1D))
    return {name: tuple(x.weight.shape)[:: 1 if isinstance(x, nn.Linear) else -1] for name, x in modules}
