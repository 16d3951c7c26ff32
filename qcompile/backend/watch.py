"""Tell whether a parameter has changed, without reading all of it at every call.

torch counts a tensor's in-place writes, but not those through `.data` or NumPy. Such a write needs an alias of the
parameter. One that is still alive shows in the count of the storage's owners. One that has come and gone was made by
`.data`, `.detach()`, `.numpy()` or a view, which are wrapped here to leave a mark. Only then are the values compared.
"""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from qcompile.system.torch_private import storage_id, storage_use_count, version_of

_WATCHES: dict[int, "Watch"] = {}  # by the parameter's id, for as long as it lives
_MEMORIES: WeakValueDictionary[Hashable, "_Memory"] = WeakValueDictionary()
_LOCK = threading.RLock()
_SAMPLED = 32  # bytes that are read at every call, since fused optimizers and collectives write with no trace
_COLUMNS = 251  # words in a row of the checksum
_ALIASES = """
    detach numpy __getitem__ view view_as reshape reshape_as flatten ravel unflatten squeeze unsqueeze t transpose
    permute narrow select chunk split unbind diagonal
"""


class _Memory:
    """The storage of some watched parameters."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage, self._key = storage, storage_id(storage)
        self.twin = storage[:]  # the same bytes. Its views do not count among the first one's owners.
        self.watches: set[int] = set()

    def has_alias(self) -> bool:
        """Whether the storage has an owner other than `_storage`, `twin` and the parameters."""
        return storage_use_count(self._key) > 2 + len(self.watches)


class Watch:
    """Tracks the writes to one parameter."""

    @staticmethod
    def of(parameter: nn.Parameter) -> "Watch":
        with _LOCK:
            if (key := id(parameter)) not in _WATCHES:
                _mark_aliases()
                _WATCHES[key] = Watch(parameter)
                weakref.finalize(parameter, lambda: _WATCHES.pop(key)._memory.watches.discard(key))
            return _WATCHES[key]

    def __init__(self, parameter: nn.Parameter) -> None:
        self.marks = self._marks_seen = 0
        self._read(parameter)

    def values(self, parameter: nn.Parameter) -> nn.Parameter:
        """A view of the parameter for qcompile's own use, which is a new object whenever the values have changed."""
        if self.marks == self._marks_seen and self._state(parameter) == self._seen and not self.is_exposed():
            return self._values
        with _LOCK:
            marks, old = self.marks, self._values
            self.marks += self.is_exposed()  # the alias may be written to and dropped before the next call
            is_same = self._state(parameter) == self._seen and _layout(parameter) == _layout(old)
            if not (is_same and torch.equal(_checksum(old), self._sum)):
                self._memory.watches.discard(id(parameter))
                self._read(parameter)
            self._marks_seen = marks
            return self._values

    def is_exposed(self) -> bool:
        """Whether the parameter can be written to without leaving a mark or being counted."""
        return not self._counts or self._memory.has_alias()

    def _state(self, parameter: nn.Parameter) -> Hashable:
        address = parameter.data_ptr()
        sample = ctypes.string_at(address, self._sampled) if address == self._address else None
        return address, self._counts and version_of(parameter), sample

    def _read(self, parameter: nn.Parameter) -> None:
        storage = parameter.untyped_storage()
        key = storage_id(storage), storage.data_ptr(), storage.nbytes()
        self._memory = _MEMORIES.get(key) or _MEMORIES.setdefault(key, _Memory(storage))
        self._memory.watches.add(id(parameter))
        self._counts, self._address = not parameter.is_inference(), parameter.data_ptr()
        self._sampled = min(_SAMPLED, parameter.nbytes) if parameter.is_cpu and parameter.is_contiguous() else 0
        with torch.inference_mode(False):
            values = torch.empty(0, dtype=parameter.dtype, device=parameter.device)
            values.set_(self._memory.twin, *_layout(parameter)[1:])
            self._values, self._sum = nn.Parameter(values, requires_grad=False), _checksum(values)
        self.marks += self.is_exposed()
        self._seen = self._state(parameter)


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, x.storage_offset(), x.shape, x.stride()


def values_of(parameter: nn.Parameter) -> nn.Parameter:
    return Watch.of(parameter).values(parameter)


def _checksum(x: Tensor) -> Tensor:
    """Sum the tensor's 64-bit words by rows and by columns, so that swapping two values changes the result too."""
    octets = x.flatten().contiguous().view(torch.uint8)
    octets = octets.clone() if octets.storage_offset() % 8 else octets
    whole = len(octets) - len(octets) % (8 * _COLUMNS)
    words = octets[:whole].view(torch.int64).view(-1, _COLUMNS)
    return torch.cat([words.sum(0), words.sum(1), octets[whole:]])


def _marking(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def marked(parameter: nn.Parameter, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and (watch := _WATCHES.get(id(parameter))):
            watch.marks += 1
        return method(parameter, *args, **kwargs)

    return marked


@functools.cache
def _mark_aliases() -> None:
    """Wrap the aliasing methods of `nn.Parameter`. Instances stay as they are, for copying, pickling and Dynamo."""
    kind: Any = nn.Parameter
    kind.data = property(_marking(kind.data.__get__), _marking(kind.data.__set__))
    kind.T, kind.mT = property(_marking(kind.T.__get__)), property(_marking(kind.mT.__get__))
    for name in _ALIASES.split():
        setattr(kind, name, _marking(getattr(kind, name)))
