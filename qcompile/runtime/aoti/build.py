"""Compile the native ops and the programs, and put them in one `.pt2` archive with the kernels and weights."""

import hashlib
import platform
import shlex
import shutil
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path

import jinja2
import torch
from torch.export import ExportedProgram

from qcompile.codegen.cpu.isa import Isa
from qcompile.codegen.cpu.source import in_groups, kernel_source, symbol_of
from qcompile.codegen.cpu.toolchain import Toolchain
from qcompile.runtime.aoti.graphs import C_SHIMS
from qcompile.runtime.aoti.image import Image
from qcompile.runtime.cpu.library import CORE
from qcompile.system import torch_private
from qcompile.system.dump import dump

# torch's loader takes any file that ends in .so for the model, so no name here does.
IMAGE_FILE = "qcompile-weights.bin"
_LIBRARY_FILE = "qcompile-library.bin"
_OWN = Path(__file__).with_name("native")
_TORCH = Path(torch.__file__).parent

# Inductor runs this script as its compiler, since it has no setting for a library's folder, nor before torch 2.13 for
# the processor. Loops that check an index are built without threads: an exception on an OpenMP thread ends the process.
_COMPILER = """#!/bin/sh
serial=
for argument; do
  shift
  case $argument in *.kernel.cpp) grep -q TORCH_CHECK "$argument" && serial=-fno-openmp ;; esac
  case $argument in -march=* | -mcpu=*) ;; *) set -- "$@" "$argument" ;; esac
done
exec {command} -Wl,--no-as-needed -L{folder} '-Wl,-rpath,$ORIGIN' "$@" $serial {baseline}
"""


class Builder:
    """Builds one archive in a scratch folder. `shared` gathers the files that all the archive's programs use."""

    def __init__(self, scratch: Path, isa: Isa) -> None:
        self._scratch, self._isa, self._toolchain = scratch, isa, Toolchain.find(isa)
        self._baseline = ["-march=x86-64"] if platform.machine() == "x86_64" else []
        self.shared = scratch / "shared"
        self.shared.mkdir()

    def native_ops(self, image: Image) -> str:
        """Build the kernels, and the library of ops that calls them. The image must be in `shared` already.

        Gives the library's name, which is unique to its content because a process maps each name only once.
        """
        groups = {f"qcompile-kernel{index}.bin": group for index, group in enumerate(in_groups(image.specs))}
        places = {spec: (name, index) for name, group in groups.items() for index, spec in enumerate(group)}
        part_files = [f"qcompile-part{index}.bin" for index in range(len(image.parts))]
        sources = [CORE.source, *(kernel_source(*x) for x in groups.values()), *(x.source for x in sorted(image.parts))]
        for name, source in zip([_LIBRARY_FILE, *groups, *part_files], sources, strict=True):
            shutil.copyfile(self._toolchain.build(source), self.shared / name)
        contents = self._scratch / "contents.h"
        contents.write_text(self._contents(image, [places[x] for x in image.specs], part_files), encoding="utf-8")
        dump("package-contents.h", contents.read_text)

        digest = hashlib.sha256()
        for path in (contents, _OWN / "ops.cpp", *sorted(self.shared.iterdir())):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        name = f"libqcompile-{digest.hexdigest()[:32]}.so.1"
        flags = [
            *("-std=c++17", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", *self._baseline, f"-Wl,-soname,{name}"),
            *(f"-I{self._scratch}", f"-I{_TORCH / 'include'}", f"-L{_TORCH / 'lib'}", "-ltorch_cpu", "-ldl"),
        ]
        self._toolchain.compile(_OWN / "ops.cpp", self.shared / name, flags)
        return name

    def _contents(self, image: Image, kernels: list[tuple[str, int]], part_files: list[str]) -> str:
        text = (_OWN / "contents.h.jinja").read_text(encoding="utf-8")
        template = jinja2.Template(text, trim_blocks=True, undefined=jinja2.StrictUndefined)
        return template.render(
            isa=self._isa.label,
            lesser_isas=[isa.label for isa in Isa if set(isa.features) < set(self._isa.features)],
            features=[name for name in self._isa.features if name != "f16c"],  # implied by AVX2, and unknown to Clang
            image_file=IMAGE_FILE,
            library_file=_LIBRARY_FILE,
            kernel_files=[name for name, _ in kernels],
            kernel_symbols=[symbol_of("qc_kernel", index) for _, index in kernels],
            part_files=part_files,
            image=image,
        )

    def archive(self, path: Path, programs: Mapping[str, ExportedProgram], ops: str, facts: Mapping[str, str]) -> None:
        """Compile `programs` into one archive. `aoti_compile_and_package` takes only one, so this calls its halves."""
        compiler = self._scratch / "compiler"
        command = self._toolchain.compiler.command.words
        words = {"command": command, "folder": [str(self.shared)], "baseline": self._baseline}
        compiler.write_text(_COMPILER.format(**{key: shlex.join(value) for key, value in words.items()}))
        compiler.chmod(0o700)
        options = {
            "aot_inductor.package": True,
            "aot_inductor.precompile_headers": False,
            "aot_inductor.custom_ops_to_c_shims": C_SHIMS,
            "aot_inductor.custom_op_libs": [f":{ops}"],
            "cpp.cxx": (str(compiler),),
            "cpp.dynamic_threads": True,  # or the count of this process would be built in
            "cpp.simdlen": 0,  # with the next: no instruction that a processor may lack
            "cpp.vec_isa_ok": False,
        }
        files, cache = {}, str(self._scratch / "inductor")
        try:
            with torch_private.temporary_cache_dir(cache), warnings.catch_warnings(action="ignore"):
                for name, program in programs.items():
                    files[name] = torch_private.aot_compile(
                        program.module(check_guards=False),
                        *program.example_inputs,
                        options=options | {"aot_inductor.metadata": dict(facts)},
                    )
        finally:
            torch_private.forget_vector_isas()  # or the caller's torch.compile would also find no vector set
        torch_private.package_aoti(str(path), files)

        # The loader unpacks data/constants beside whichever program it is asked for.
        with zipfile.ZipFile(path, "a") as archive:
            root = archive.namelist()[0].partition("/")[0]
            for file in sorted(self.shared.iterdir()):
                archive.write(file, f"{root}/data/constants/{file.name}")
