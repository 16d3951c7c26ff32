"""Keep an artifact's repacked weights on disk, so that the next load need not repack them."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

import qcompile.errors
from qcompile.codegen.cpu.layout import layout_of
from qcompile.codegen.spec import Format
from qcompile.system import weight_cache
from qcompile.system.pages import ALIGNMENT

# The Python between an artifact's files and the kernels' bytes.
_CODE = (
    *("formats/artifact/*.py", "ir/*.py", "ir/encodings/*.py", "codegen/*.py", "codegen/cpu/*.py", "runtime/bind.py"),
    *(f"passes/{name}.py" for name in ("device", "absorb_latents", "expand_tables", "lower", "fuse")),
    *("runtime/cpu/target.py", "runtime/cpu/saved_weights.py", "system/weight_cache.py", "system/pages.py"),
)


class SavedWeights:
    """The weights of one binding, in the order in which it asks for them. The cache has all of them or none.

    Args:
        checksum: of the artifact's manifest.
        recipe: whatever else decides their bytes: which rows are stacked, and the native code that repacks them.
    """

    def __init__(self, checksum: str, recipe: str) -> None:
        self._name, self._key = checksum, "\n".join([checksum, recipe, _code_digest(), torch.__version__])
        self._unread = weight_cache.read(self._name, self._key)
        self._made: list[memoryview] = []

    def next(self, stored: Format, experts: int, pack: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        """The result of `pack`, which is called only if the cache lacks it."""
        if self._unread is None:
            (repacked,) = pack()
            self._made.append(repacked.view(-1).numpy().data)
            return (repacked,)
        size = experts * layout_of(stored).stride or layout_of(stored).nbytes
        repacked = torch.frombuffer(self._unread, dtype=torch.uint8, count=size)
        self._unread = self._unread[size + -size % ALIGNMENT :]
        return (repacked.view(experts, -1) if experts else repacked,)

    def keep(self) -> str | None:
        """Have the weights written, if they were repacked. Says why if they cannot be."""
        return weight_cache.write_later(self._name, self._key, self._made)


@cache
def _code_digest() -> str:
    root = Path(qcompile.errors.__file__).parent
    paths = (path for pattern in _CODE for path in sorted(root.glob(pattern)))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
