"""Open a package, and run its programs."""

import ctypes
import math
import os
import sysconfig
import weakref
from pathlib import Path

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from qcompile.errors import QCompileError, first_line
from qcompile.formats.artifact import records
from qcompile.formats.artifact.folder import locate
from qcompile.formats.artifact.manifest import ARCHIVE, MANIFEST, read_manifest, read_small
from qcompile.formats.artifact.records import Malformed, within
from qcompile.formats.artifact.signature import decode_signature
from qcompile.formats.artifact.vocabulary import DTYPES, lookup
from qcompile.formats.assets import Assets
from qcompile.ir.interpreter import CPU
from qcompile.report import Report
from qcompile.runtime.aoti.description import DESCRIPTION, FORWARD, OWN_FILES, REPORT, STEP, Description
from qcompile.runtime.bind import Kernels, Machine
from qcompile.runtime.cpu.memory import zeroed_pages
from qcompile.runtime.session import Session
from qcompile.system import torch_private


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
        for file in manifest.files:
            with within(file.name):
                file.check(path := locate(folder, file.name))
                if file.name != ARCHIVE:
                    files[file.name] = read_small(path)
        with within(REPORT):
            report = records.decode(files.pop(REPORT), Report)
        with within(DESCRIPTION):
            description = records.decode(files.pop(DESCRIPTION), Description)
            _check_fits(folder, description, machine)
            return Package(locate(folder, ARCHIVE), description, report, Assets(files, manifest.source))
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


class Package:
    """A loaded archive. Its programs share one copy of the weights, and no longer need the folder."""

    def __init__(self, archive: Path, description: Description, report: Report, assets: Assets) -> None:
        self.report, self.assets, self.page = report, assets, description.page
        self.signature = decode_signature(description.signature)
        self.dtype = lookup(DTYPES, description.dtype, "dtype")
        self.output_dtypes = [lookup(DTYPES, name, "dtype") for name in description.output_dtypes]
        try:
            # `aoti_load_package` wraps this loader, but first runs the compiler to learn about the processor.
            self._programs = {
                name: torch_private.AOTIModelPackageLoader(str(archive), name, False, 1, -1)
                for name in ((FORWARD, STEP) if self.page else (FORWARD,))
            }
            self._ops = ctypes.CDLL(description.library, os.RTLD_NOLOAD)
        except (RuntimeError, OSError) as error:
            cause = first_line(error)
            raise QCompileError(
                f"torch cannot load {archive}: {cause:.300}. It is unpacked in /tmp, which must have room and let "
                "programs run. Otherwise export it again on a system like this one."
            ) from error
        self._ops.qcompile_open.restype = ctypes.c_bool
        if not self._ops.qcompile_open():
            raise QCompileError(self._last_error())
        weakref.finalize(self, self._ops.qcompile_close)

    def run(self, program: str, inputs: list[Tensor]) -> list[Tensor]:
        try:
            outputs: list[Tensor] = self._programs[program].run(inputs)
        except RuntimeError as error:
            raise QCompileError(
                self._last_error()
                or "The package failed on these inputs, and wrote why to stderr. An index may be out of range, or the "
                "model's code may take another path at these sizes. Pass inputs like the example's."
            ) from error
        return outputs

    def _last_error(self) -> str:
        message = ctypes.create_string_buffer(1024)
        self._ops.qcompile_take_error(message, ctypes.c_size_t(len(message)))
        return message.value.decode(errors="replace")


class PackageSession(Session):
    """Runs the package's `step` program, which does what `NativeSession` does."""

    def __init__(self, package: Package, batch: int, capacity: int) -> None:
        assert package.page
        shape = package.page.shape(batch, capacity)
        super().__init__(batch, capacity, CPU, math.prod(shape))
        self._package, self._cache = package, zeroed_pages(math.prod(shape), huge=True).view(shape)

    def _run(self, tokens: Tensor, positions: Tensor) -> Tensor:
        mask = self.mask.narrow(1, self.length, tokens.shape[1])
        return self._package.run(STEP, [tokens, mask, positions, self._cache])[0]
