"""The engine of a model that was loaded from an ahead-of-time package."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from qcompile.errors import QCompileError
from qcompile.ir.interpreter import CPU, Placement
from qcompile.ir.language import LanguageModel
from qcompile.ir.variants import Change
from qcompile.runtime.aoti.description import FORWARD
from qcompile.runtime.aoti.package import Package, PackageSession
from qcompile.runtime.engine import Engine
from qcompile.runtime.generate import Decoder
from qcompile.runtime.torch_session import UncachedSession


class PackageEngine(Engine):
    """Runs the package's compiled programs, on the CPU."""

    def __init__(self, package: Package) -> None:
        super().__init__(package.signature, package.dtype, package.output_dtypes, CPU, None)
        self._package, self._placement = package, Placement(CPU, (*Placement.widened, package.dtype))

    def _run_graph(self, inputs: list[Tensor], changes: Sequence[Change]) -> list[Tensor]:
        if changes:
            raise QCompileError(
                "A package takes neither packed documents nor token_type_ids that its graph lacks. Load an artifact."
            )
        return self._package.run(FORWARD, [self._placement(x).contiguous() for x in inputs])

    def _new_decoder(self, limits: LanguageModel) -> Decoder:
        if self._package.page is None:
            return Decoder(limits, CPU, partial(UncachedSession, self._logits, CPU))
        return Decoder(limits, CPU, partial(PackageSession, self._package))
