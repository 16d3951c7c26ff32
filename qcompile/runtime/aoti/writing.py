"""Export a model as a package."""

import copy
import os
import sys
import sysconfig
import tempfile
import warnings
from pathlib import Path

import torch

from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.toolchain import Toolchain, chosen_isa
from qcompile.errors import KernelBuildError, QCompileError, QCompileWarning, first_line, warn
from qcompile.formats.artifact import check_destination, is_artifact, records
from qcompile.formats.artifact.folder import is_package, replacing, users_files
from qcompile.formats.artifact.manifest import ARCHIVE, MANIFEST, check_names, write_manifest
from qcompile.formats.artifact.records import Malformed
from qcompile.formats.artifact.signature import encode_signature
from qcompile.formats.artifact.types import SizeNames
from qcompile.formats.artifact.vocabulary import DTYPES, name_in
from qcompile.formats.assets import CARD, Assets
from qcompile.formats.card import with_card
from qcompile.ir.ops import qc
from qcompile.ir.program import type_of
from qcompile.report import Report, some
from qcompile.runtime.aoti import graphs
from qcompile.runtime.aoti.build import IMAGE_FILE, Builder
from qcompile.runtime.aoti.image import Image
from qcompile.runtime.aoti.package import (
    DESCRIPTION,
    FORWARD,
    OWN_FILES,
    REPORT,
    STEP,
    CachePage,
    Description,
)
from qcompile.runtime.bind import Bound, Kernels, Machine, bind
from qcompile.runtime.cpu.instructions import BLOCK, NativePlan
from qcompile.runtime.cpu.library import SCAN
from qcompile.runtime.cpu.plan import plan_step
from qcompile.runtime.step import NoStepError, derive_step
from qcompile.system.progress import progress

_POSITIONS = 2**15  # that a step can reach in a model that states no context
_PAGE_EXTRA = 64  # bytes, as room for the cache's length


def export(bound: Bound, assets: Assets, folder: str | os.PathLike[str]) -> None:
    """Write a package atomically: if this is interrupted, `folder` holds either the old one or the new one."""
    _check(bound, folder)
    folder, isa = Path(os.path.expanduser(folder)), chosen_isa()
    try:
        check_names([MANIFEST, *OWN_FILES, *assets.files])
        bound = _on_kernels_for(bound, isa)
        report = copy.deepcopy(bound.program.report)
        report.name_kernels(bound.kernel_names)
        if assets.tensors:
            report.skip(some("tensor", list(assets.tensors)), "left out: a package holds only what it runs")
        step = _native_step(bound, report)
        with replacing(folder) as staging, progress("Building the package"), torch.random.fork_rng([]):
            description = _write_archive(bound, step, isa, assets, staging / ARCHIVE)
            (staging / DESCRIPTION).write_bytes(records.encode(description))
            (staging / REPORT).write_bytes(report.to_json().encode())
            files, theirs = with_card(assets, report, "aoti").files, users_files(folder, [CARD])
            Assets(files := {name: x for name, x in files.items() if name not in theirs}).write(staging)
            write_manifest(staging, {*OWN_FILES, *files}, **assets.origin)
    except KernelBuildError as error:
        raise QCompileError(f"format='aoti' needs the C++ kernels, but {error}.") from error
    except Malformed as error:
        raise QCompileError(f"format='aoti' cannot hold this model: {error}. It still runs in this process.") from None
    except OSError as error:
        raise QCompileError(f"Cannot export to {folder}: {error}. Put that right, or pick another folder.") from error


def _check(bound: Bound, folder: str | os.PathLike[str]) -> None:
    if bound.machine.device.type != "cpu":
        raise QCompileError(
            f"format='aoti' holds only CPU kernels, and this model is on {bound.machine.device}. Call .to('cpu') for a "
            "CPU package, or use save for a GPU."
        )
    if sys.platform != "linux":
        raise QCompileError(f"format='aoti' works on Linux, not on {sys.platform}. Use save.")
    check_destination(folder)
    if is_artifact(folder) and not is_package(folder):
        raise QCompileError(
            f"{os.fspath(folder)} holds an artifact, which cannot be got back from a package, so it will not be "
            "replaced. Pick another folder."
        )
    graphs.check_ops(bound)


def _on_kernels_for(bound: Bound, isa: Isa) -> Bound:
    """Return the model on C++ kernels for `isa`, binding it again if it runs on any others."""
    if Toolchain.find(isa).compiler.command.is_zig:
        raise QCompileError(
            "format='aoti' links to torch's own C++ runtime and OpenMP, which the compiler from ziglang cannot do. "
            "Install g++ or clang++, or use save."
        )
    if any(call.kernel.name != f"cpp {isa.label}" for call in bound.kernel_calls.values()):
        with warnings.catch_warnings(action="ignore", category=QCompileWarning):
            bound = bind(bound.program, Machine(kernels=Kernels.CPP, exact_activations=bound.machine.exact_activations))
    if bound.fallback:
        raise KernelBuildError(bound.fallback)
    if why := bound.slowed.get(f"the {isa.label} kernels"):
        raise KernelBuildError(f"{isa.label} cannot be used: {why}; name another instruction set in QCOMPILE_CPU_ISA")
    for layer, kernel in bound.kernel_names.items():
        if not kernel.startswith("cpp"):
            raise KernelBuildError(f"{layer} runs on the {kernel}. Use save")
    return bound


def _native_step(bound: Bound, report: Report) -> NativePlan | None:
    if (limits := bound.program.signature.language_model) is None:
        return None
    try:
        if (step := derive_step(bound)).end_position is not None:
            raise NoStepError(f"the model computes differently from position {step.end_position} on")
        plan = plan_step(step)
    except (NoStepError, KernelBuildError) as error:
        report.skip("the KV cache", why := f"{error}, so generate runs the whole sequence for each token")
        warn(f"Exporting without the KV cache: {why}.")
        return None
    if limits.context is None:
        report.skip(f"positions from {_POSITIONS} on", "the model states no context, and a package needs one")
    # torch computes the tables. Inductor's sines would differ in their last bit, and so would the tokens.
    return plan.for_positions(range(limits.context or _POSITIONS))


def _write_archive(bound: Bound, step: NativePlan | None, isa: Isa, assets: Assets, path: Path) -> Description:
    program = bound.program
    signature = encode_signature(program.signature, SizeNames())
    page = None
    if step:
        size = step.page_bytes + step.window_bytes + _PAGE_EXTRA
        page = CachePage(BLOCK, size, -(-step.state_bytes // size))
    with tempfile.TemporaryDirectory(prefix="qcompile-") as scratch:
        builder = Builder(Path(scratch), isa)
        with (builder.shared / IMAGE_FILE).open("wb") as file:
            image = Image(file, bound.kernel_calls, step)
        if bound.program.find(qc.scan.default):
            image.parts.add(SCAN)
        library = builder.native_ops(image)
        facts = {"qcompile.instructions": isa.label}
        if step and page:
            stops = assets.json("generation_config.json").get("eos_token_id")
            facts |= {
                "qcompile.page_tokens": str(page.tokens),
                "qcompile.page_bytes": str(page.bytes),
                "qcompile.state_pages": str(page.state_pages),
                "qcompile.context": str(step.end_position),
                "qcompile.stop_tokens": " ".join(map(str, [stops] if isinstance(stops, int) else stops or [])),
            }
        try:
            programs = {FORWARD: graphs.forward_program(bound, image.layers)}
            if step and page:
                programs[STEP] = graphs.step_program(image.plan, step.vocabulary, page.bytes)
            builder.archive(path, programs, library, facts)
        except (QCompileError, OSError):
            raise
        except Exception as error:  # export and Inductor share no base class
            cause = first_line(error)
            raise QCompileError(
                f"AOTInductor cannot compile this model: {type(error).__name__}: {cause:.300}. Use save instead."
            ) from error
    return Description(
        torch=str(torch.__version__),
        platform=sysconfig.get_platform(),
        instructions=isa.label,
        exact_activations=bound.machine.exact_activations,
        library=library,
        dtype=name_in(DTYPES, program.dtype),
        output_dtypes=[name_in(DTYPES, type_of(node).dtype) for node in program.outputs],
        signature=signature,
        page=page,
    )
