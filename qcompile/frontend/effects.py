"""Detect the side effects of a call, which a graph would not reproduce.

Not every assignment is one. A model may keep a value for its caller to look at, or cache a table on its first call.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, UntypedStorage, nn

from qcompile.errors import QCompileError
from qcompile.frontend.attributes import Attributes, is_dense, settings_of
from qcompile.system.torch_private import OpInterceptor, OpOverload, schema_of, tree_leaves

_STATE = "The model keeps a state from one call to the next, which a graph cannot do."
_NOISE = 1e-3  # between two runs of the same ops


def _storages(values: Iterable[Any]) -> list[UntypedStorage]:
    return [x.untyped_storage() for x in values if is_dense(x)]


class _AccessLog(OpInterceptor):
    """Records the storages that ops read and write, and those whose values depend on the inputs."""

    def __init__(self, held: Iterable[Tensor], inputs: Iterable[Tensor]) -> None:
        super().__init__()
        self._held = set(_storages(held))
        self.read, self.written = WeakSet[UntypedStorage](), WeakSet[UntypedStorage]()
        self.from_inputs = WeakSet(_storages(inputs))
        self.saved: dict[UntypedStorage, UntypedStorage] = {}  # what was held, from before the first write to it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, parameters = kwargs or {}, schema_of(func).arguments if isinstance(func, OpOverload) else ()
        named = dict(zip((x.name for x in parameters), args, strict=False)) | kwargs
        targets = [named.get(x.name) for x in parameters if x.alias_info and x.alias_info.is_write]
        read, written = _storages(tree_leaves((args, kwargs))), _storages(tree_leaves(targets))
        self.saved |= {x: x.clone() for x in written if x in self._held and x not in self.saved}
        self.read.update(read)
        self.written.update(written)
        result = func(*args, **kwargs)
        if any(x in self.from_inputs for x in read):
            self.from_inputs.update(_storages(tree_leaves(result)))
        return result


@contextmanager
def watching(held: Attributes, inputs: Iterable[Tensor] = ()) -> Iterator[_AccessLog]:
    """Log the accesses in the block, and afterwards undo its writes to the `held` tensors."""
    watch = _AccessLog(held.data, inputs)
    try:
        with watch:
            yield watch
    finally:
        for storage, old in watch.saved.items():
            storage.copy_(old)


def effect_of(
    model: nn.Module, arguments: Callable[[], object], call: Callable[[Any], list[Tensor]]
) -> tuple[str | None, list[Tensor]]:
    """Run `call` on fresh `arguments()`. Returns a sentence on its side effect, or `None`, and its outputs."""
    before, given = Attributes(model), Attributes(named := arguments())
    with torch.random.fork_rng([]), watching(before, given.data) as first:
        outputs = call(named)
    if not given.unchanged() or any(x in first.written for x in _storages(given.data)):
        return "The model writes to its arguments, which a graph cannot do.", outputs
    if first.saved:
        name = next((name for name, x in model.state_dict().items() if first.saved.keys() & _storages([x])), "tensors")
        return f"The model writes to its own {name} as it runs, which a graph cannot do.", outputs

    between, old = Attributes(model), set(_storages(before.data))
    if before.unchanged() and old.issuperset(_storages(between.data)):
        return None, outputs
    settings, named = settings_of(model), arguments()
    try:
        with watching(between) as second:
            again = call(named)
    except QCompileError:  # so the first call has left it unable to take a second
        return _STATE, outputs
    after = Attributes(model).data
    if (
        second.saved
        or settings != settings_of(model)
        or len(after) != len(between.data)
        or not _are_close(outputs, again)
    ):
        return _STATE, outputs
    for left, new in zip(between.data, after, strict=True):
        is_carried = (storage := left.untyped_storage()) not in old and storage in second.read
        if is_carried and (storage in first.from_inputs or not torch.equal(left, new)):
            return _STATE, outputs
    return None, outputs


def _are_close(outputs: list[Tensor], others: list[Tensor]) -> bool:
    if [x.shape for x in outputs] != [x.shape for x in others]:
        return False
    pairs = ((x.nan_to_num(0, 0, 0) * 1.0, y.nan_to_num(0, 0, 0) * 1.0) for x, y in zip(outputs, others, strict=True))
    return all((x - y).norm() <= _NOISE * y.norm() for x, y in pairs)
