"""Where each of a transformers model's parameters lies among a GGUF file's tensors."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import gguf
import torch
from torch import Tensor

from qcompile.formats.external.gguf.families import NAMES, TRANSFORMS, Family
from qcompile.formats.external.gguf.metadata import role_of
from qcompile.formats.external.gguf.transforms import Transform
from qcompile.formats.external.settings import UnsupportedError

TABLE, HEAD = "token_embd.weight", "output.weight"
_ARCHITECTURES = {name: arch for arch, name in gguf.MODEL_ARCH_NAMES.items()}
# Besides vectors, llama.cpp computes with these only in float32, or its own tools keep them so.
_FLOAT32 = re.compile(r"(position_embd|ffn_gate_inp\w*|ssm_conv1d|shortconv\.conv|\w*_norm)\.weight|(?!.*\.weight$).*")


@dataclass(frozen=True)
class Layout:
    """A parameter as a matrix in the graph's orientation, whose rows are dealt out to one or more tensors.

    A stack of experts is one matrix, and each element of a vector is a row.
    """

    name: str  # the tensor's, before any split
    shape: tuple[int, ...]  # the parameter's
    transforms: tuple[Transform, ...]
    config: Any

    @property
    def is_transposed(self) -> bool:
        return any(x.is_transposed for x in self.transforms)

    @property
    def is_vector(self) -> bool:
        return len(self.shape) < 2 or self.name.endswith(".bias")

    @property
    def needs_float32(self) -> bool:
        return self.is_vector or bool(_FLOAT32.fullmatch(role_of(self.name)))

    @property
    def width(self) -> int:
        return 1 if self.is_vector else self._oriented[-1]

    @property
    def _oriented(self) -> tuple[int, ...]:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if self.is_transposed else self.shape

    def parts(self, device: str = "cpu") -> dict[str, Tensor]:
        """The numbers of each tensor's rows, in its shape less the last axis."""
        shape = self.shape if self.is_vector else self._oriented[:-1]
        rows = torch.empty(shape, device=device) if device == "meta" else torch.arange(math.prod(shape)).view(shape)
        for transform in self.transforms:
            rows = transform.rows(rows, self.config) if transform.rows else rows
        for transform in self.transforms:
            if transform.split:
                names = (self._beside(role) for role in transform.into)
                return dict(zip(names, transform.split(rows, self.config), strict=True))
        return {self.name: rows}

    def _beside(self, role: str) -> str:
        return f"{self.name.removesuffix(role_of(self.name))}{role}.{self.name.rpartition('.')[2]}"

    def is_turned(self, part: str) -> bool:
        return any(part == self._beside(role) for transform in self.transforms for role in transform.turned)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Each tensor's shape. This takes no memory, whatever sizes the config claims."""
        shapes = {name: (*x.shape, *[self.width] * (not self.is_vector)) for name, x in self.parts("meta").items()}
        return {name: (*x[:-2], x[-1], x[-2]) if self.is_turned(name) else x for name, x in shapes.items()}

    def columns(self) -> Tensor | None:
        """The parameter's column in each of the file's, if they are in another order."""
        order = own = torch.arange(self.width)
        for transform in self.transforms:
            order = transform.columns(order, self.config) if transform.columns else order
        return None if torch.equal(order, own) else order

    def to_matrix(self, parameter: Tensor) -> Tensor:
        """The rows that `parts` numbers, with the values and the columns that the file holds."""
        for transform in self.transforms:
            parameter = transform.to_file(parameter.float()) if transform.to_file else parameter
        matrix = (parameter.mT if self.is_transposed else parameter).reshape(-1, self.width)
        return matrix if (columns := self.columns()) is None else matrix[:, columns]

    def from_matrix(self, matrix: Tensor) -> Tensor:
        matrix = matrix if (columns := self.columns()) is None else matrix[:, columns.argsort()]
        for transform in reversed(self.transforms):
            matrix = transform.from_file(matrix.float()) if transform.from_file else matrix
        return matrix.reshape(self._oriented).mT if self.is_transposed else matrix.reshape(self.shape)


def layouts_of(family: Family, model: Any, held: Collection[str] = ()) -> dict[str, Layout]:
    """Lay out each parameter of a language model, without any towers. `held` names a file's tensors, on reading."""
    config = model.config.get_text_config()
    names, layouts = gguf.get_tensor_name_map(_ARCHITECTURES[family.arch], config.num_hidden_layers), {}
    paths = {module: path for path, module in model.named_modules()}
    decoder, head = f"{paths[model.get_decoder()]}.", f"{paths[model.get_output_embeddings()]}."
    for parameter, tensor in model.state_dict().items():
        if parameter.startswith(head):
            name = f"output.{parameter.removeprefix(head)}"
        elif config is model.config:
            name = _name(parameter, names)
        elif parameter.startswith(decoder):
            name = _name(f"model.{parameter.removeprefix(decoder)}", names)
        else:
            continue
        matching = (x for pattern, x in {**TRANSFORMS, **family.transforms}.items() if re.match(pattern, role_of(name)))
        applied = (x for x in matching if not (x.split and (name in held or (x.turned and not held))))
        layouts[parameter] = Layout(name, tuple(tensor.shape), tuple(applied), config)
    return layouts


def _name(parameter: str, names: gguf.TensorNameMap) -> str:
    layer = re.search(r"\.(\d+)\.", parameter)
    for end, role in NAMES.items():
        if f".{parameter}".endswith(f".{end}"):
            return f"blk.{layer[1]}.{role}" if layer else role
    for spelling in (parameter, parameter.partition(".")[2]):  # the package has some without the base model's name
        if name := names.get_name(spelling, try_suffixes=(".weight", ".bias")):
            return name
    raise UnsupportedError(f"it has the tensor {parameter}, which llama.cpp has no place for")
