"""A compiled model that runs from an ahead-of-time package."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn, Self

import torch
from torch import Tensor, nn

from qcompile.errors import QCompileError
from qcompile.formats.assets import Assets
from qcompile.ir.interpreter import CPU, Placement
from qcompile.ir.language import LanguageModel
from qcompile.ir.variants import Change
from qcompile.model import CompiledModel
from qcompile.report import Report
from qcompile.runtime.aoti.description import FORWARD
from qcompile.runtime.aoti.package import Package, PackageSession
from qcompile.runtime.session import Decoder
from qcompile.runtime.torch_session import UncachedSession


class PackagedModel(CompiledModel):
    """It is called, and generates, like the model that was exported. It has no graph to save or to move."""

    def __init__(self, package: Package) -> None:
        nn.Module.__init__(self)
        self._package, self.assets = package, package.assets
        self._signature, self._output_dtypes = package.signature, package.output_dtypes
        self.dtype = self._own_dtype = package.dtype
        self._placement = Placement(CPU, (*Placement.widened, package.dtype))
        vars(self)["graph_module"] = None
        self.eval()

    @property
    def device(self) -> torch.device:
        return CPU

    @property
    def report(self) -> Report:
        return copy.deepcopy(self._package.report)

    def _run_graph(self, inputs: list[Tensor], changes: Sequence[Change]) -> list[Tensor]:
        if changes:
            raise QCompileError(
                "A package takes neither packed documents nor token_type_ids that its graph lacks. Load an artifact."
            )
        return self._package.run(FORWARD, [self._placement(x).contiguous() for x in inputs])

    def _new_decoder(self, limits: LanguageModel) -> Decoder:
        if self._package.page is None:
            return Decoder(limits, CPU, None, lambda batch, capacity: UncachedSession(self._logits))
        return Decoder(limits, CPU, self._package.page, partial(PackageSession, self._package))

    def _save(self, folder: str | os.PathLike[str], assets: Assets) -> NoReturn:
        raise QCompileError("A package cannot be saved or exported again. Copy its folder, or start from an artifact.")

    def export(self, folder: str | os.PathLike[str], *args: object, **kwargs: object) -> NoReturn:
        self._save(folder, self.assets)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        if (device := fn(torch.empty(0, device=CPU)).device) != CPU:
            raise QCompileError(f"A package runs only on the CPU, not on {device}. Load an artifact instead.")
        return super()._apply(fn, recurse)
