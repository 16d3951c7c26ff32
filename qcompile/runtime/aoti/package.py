"""A package's folder: its files, and how to open it and run its programs."""

import ctypes
import math
import os
import sysconfig
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from qcompile.errors import QCompileError, first_line
from qcompile.formats.artifact import records
from qcompile.formats.artifact.folder import locate
from qcompile.formats.artifact.manifest import ARCHIVE, MANIFEST, read_manifest, read_small
from qcompile.formats.artifact.records import Malformed, Record, within
from qcompile.formats.artifact.signature import SignatureRecord, decode_signature
from qcompile.formats.artifact.vocabulary import DTYPES, lookup
from qcompile.formats.assets import CARD, Assets
from qcompile.ir.interpreter import CPU, Placement
from qcompile.ir.language import LanguageModel
from qcompile.ir.variants import Change
from qcompile.report import Report
from qcompile.runtime.bind import Kernels, Machine
from qcompile.runtime.cpu.memory import zeroed_pages
from qcompile.runtime.decoder import Decoder
from qcompile.runtime.engine import Engine
from qcompile.runtime.session import CachedSequence, Tokens
from qcompile.runtime.text_sessions import Text, UncachedSession, whole_texts
from qcompile.system import torch_private

DESCRIPTION, REPORT = "package.json", "report.json"
OWN_FILES = ARCHIVE, DESCRIPTION, REPORT
FORWARD, STEP = "model", "step"  # the archive's programs. torch's loaders take the first by default.


class CachePage(Record):
    """The size of one page of the KV cache, which is a uint8 tensor `[batch, pages, bytes]`."""

    tokens: int
    bytes: int
    state_pages: int = 0  # that recurrences take, besides the pages for the tokens

    def shape(self, batch: int, capacity: int) -> tuple[int, int, int]:
        return batch, -(-capacity // self.tokens) + self.state_pages, self.bytes


class Description(Record):
    """The content of `package.json`, which says how to call the archive."""

    torch: str
    platform: str
    instructions: str
    exact_activations: bool
    library: str  # that holds the native ops
    dtype: str  # the model's own
    output_dtypes: list[str]
    signature: SignatureRecord
    page: CachePage | None = None  # None where the archive has no step


def load(folder: str | os.PathLike[str], machine: Machine, allow_native_code: bool) -> "Package":
    """Open the package in `folder`. Every file is checked before any of its code runs."""
    folder = Path(os.path.expanduser(folder))
    if allow_native_code is not True:
        raise QCompileError(
            f"{folder} is an ahead-of-time package. It holds machine code, which can do whatever this process can. If "
            "you trust where it came from, pass allow_native_code=True."
        )
    if machine.device.type != "cpu" or machine.generator is not Kernels.CPP:
        raise QCompileError(
            f"{folder} is an ahead-of-time package, which runs only its own kernels, on the CPU. Leave out device and "
            "kernels, or load an artifact."
        )
    try:
        with within(MANIFEST):
            manifest = read_manifest(locate(folder, MANIFEST))
            if missing := set(OWN_FILES).difference(file.name for file in manifest.files):
                raise Malformed(f"it does not list {min(missing)}")
        files = {}
        for file in (file for file in manifest.files if file.name != CARD):  # the user may edit the model card
            with within(file.name):
                file.check(path := locate(folder, file.name))
                if file.name != ARCHIVE:
                    files[file.name] = read_small(path)
        with within(REPORT):
            report = records.decode(files.pop(REPORT), Report)
        with within(DESCRIPTION):
            description = records.decode(files.pop(DESCRIPTION), Description)
            _check_fits(folder, description, machine)
            return Package(locate(folder, ARCHIVE), description, report, Assets(files, **manifest.origin))
    except (Malformed, OSError) as error:
        raise QCompileError(f"The package {folder} is damaged. {error}. Copy it or export it again.") from None


def _check_fits(folder: Path, description: Description, machine: Machine) -> None:
    if description.platform != (own := sysconfig.get_platform()):
        raise QCompileError(f"{folder} was built for {description.platform}, and this is {own}. Export it again here.")
    release = ".".join(description.torch.split(".")[:2])
    if TorchVersion(".".join(torch.__version__.split(".")[:2])) < release:
        raise QCompileError(
            f"{folder} was built with torch {release}, and this is {torch.__version__}. Upgrade torch, or export it "
            "again with this one."
        )
    if machine.exact_activations and not description.exact_activations:
        raise QCompileError(
            f"The kernels in {folder} round activations. For exact_activations=True, export a model that has it."
        )


class Package(Engine):
    """Runs a loaded archive's programs on the CPU. They share one copy of the weights, and do not need the folder."""

    def __init__(self, archive: Path, description: Description, report: Report, assets: Assets) -> None:
        dtype, *output_dtypes = (lookup(DTYPES, x, "dtype") for x in (description.dtype, *description.output_dtypes))
        super().__init__(decode_signature(description.signature), dtype, output_dtypes, CPU, None)
        self.report, self.assets, self.page = report, assets, description.page
        self._placement = Placement(CPU, (*Placement.widened, dtype))
        try:
            # `aoti_load_package` wraps this loader, but first runs the compiler to learn about the processor.
            self._programs = {
                name: torch_private.AOTIModelPackageLoader(str(archive), name, False, 1, -1)
                for name in ((FORWARD, STEP) if self.page else (FORWARD,))
            }
            self._ops = ctypes.CDLL(description.library, os.RTLD_NOLOAD)
        except (RuntimeError, OSError) as error:
            raise QCompileError(
                f"torch cannot load {archive}: {first_line(error):.300}. It is unpacked in /tmp, which must have room "
                "and let programs run. Otherwise export it again on a system like this one."
            ) from error
        self._ops.qcompile_open.restype = ctypes.c_bool
        if not self._ops.qcompile_open():
            raise QCompileError(self._last_error())
        weakref.finalize(self, self._ops.qcompile_close)

    def run(self, program: str, inputs: list[Tensor]) -> list[Tensor]:
        try:
            return self._programs[program].run(inputs)
        except RuntimeError as error:
            raise QCompileError(
                self._last_error()
                or "The package failed on these inputs, and wrote why to stderr. An index may be out of range, or the "
                "model's code may take another path at these sizes. Pass inputs like the example's."
            ) from error

    def _run_graph(self, inputs: list[Tensor], changes: Sequence[Change]) -> list[Tensor]:
        if changes:
            raise QCompileError(
                "A package takes neither packed documents nor token_type_ids that its graph lacks. Load an artifact."
            )
        return self.run(FORWARD, [self._placement(x).contiguous() for x in inputs])

    def _new_decoder(self, limits: LanguageModel) -> Decoder:
        if self.page is None:
            return Decoder(limits, CPU, lambda _: UncachedSession(self._logits, CPU))
        return Decoder(limits, CPU, partial(PackageSession, self))

    def _last_error(self) -> str:
        message = ctypes.create_string_buffer(1024)
        self._ops.qcompile_take_error(message, ctypes.c_size_t(len(message)))
        return message.value.decode(errors="replace")


@dataclass(eq=False)
class _Cache:
    memory: Tensor
    capacity: int
    length: int = 0


class PackageSession(UncachedSession):
    """Runs the package's `step` program, whose cache is one tensor for a whole batch, with room for twice `positions`.

    Only the package knows that tensor's layout. So after a step back, or in another batch, the text is run again.
    """

    def __init__(self, package: Package, positions: int) -> None:
        super().__init__(package._logits, CPU)
        assert package.page
        self._package, self._page, self._positions = package, package.page, positions

    def _run_rectangle(self, sequences: list[CachedSequence], new: Tokens, keep: int) -> Tensor:
        batch, start, text = len(sequences), sequences[0].length, whole_texts(sequences, new, CPU)
        cache, end = (sequences[0].states.computed or [None])[0], text.ids.shape[1]
        is_own = cache and [x.states.computed for x in sequences] == [(cache, row) for row in range(len(cache.memory))]
        if not (cache and is_own and cache.length == start and end <= cache.capacity):
            shape = self._page.shape(batch, capacity := 2 * max(end, self._positions))
            cache, start = _Cache(zeroed_pages(math.prod(shape), huge=True).view(shape), capacity), 0
            for row, sequence in enumerate(sequences):
                sequence.states = Text(sequence.states.tokens, (cache, row))
        cache.length, logits = -1, []  # until it is known again
        for stop in range(end + 1 - keep, end + 1):  # the program gives only its last position's logits
            part = text.cut(start, start := stop)
            logits += self._package.run(STEP, [part.ids, part.mask.long(), part.positions, cache.memory])
        cache.length = end
        return logits[0] if keep == 1 else torch.stack(logits, 1).flatten(0, 1)

    def bytes_for(self, length: int) -> int:
        return math.prod(self._page.shape(1, length))
