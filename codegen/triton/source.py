"""A generated kernel, and the rendering of one from its template."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2
import torch

from qcompile.codegen.triton.platform import Platform

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["tl"] = lambda dtype: str(dtype).replace("torch.", "tl.")

TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


@dataclass(frozen=True)
class Source:
    """A Python module that defines the Triton kernel `name`, whose arguments are `pointers`, then `integers`."""

    name: str
    text: str
    pointers: tuple[tuple[str, torch.dtype], ...]
    integers: tuple[str, ...]
    options: tuple[tuple[str, int], ...]  # for the launch, or the compiler

    @property
    def signature(self) -> dict[str, str]:
        """The arguments' types, as Triton's compiler takes them."""
        return {name: "*" + TYPE_NAMES[dtype] for name, dtype in self.pointers} | dict.fromkeys(self.integers, "i32")


def render(
    template: str,
    name: str,
    platform: Platform,
    origin: Sequence[object],
    pointers: Mapping[str, torch.dtype],
    integers: Sequence[str],
    warps: int,
    **context: object,
) -> Source:
    """Render a kernel from `template`. The comment at the top of its source lists the objects in `origin`."""
    text = _TEMPLATES.get_template(f"{template}.py.jinja").render(
        name=name,
        platform=platform,
        origin=[line for item in origin for line in textwrap.wrap(repr(item), 112, subsequent_indent="    ")],
        parameters=[*pointers, *integers],
        integers=list(integers),
        **context,
    )
    options = {"num_warps": warps, "enable_fp_fusion": True}
    if platform.overlaps_launches:
        options["launch_pdl"] = True
    if platform.capability:  # left alone, the assembler spills a word or two to reach a round number
        options["maxnreg"] = min(255, 2048 // warps)
    return Source(name, text, tuple(pointers.items()), tuple(integers), tuple(options.items()))


def power_of_two(size: int) -> int:
    """Round `size` up to a power of two."""
    return 1 << (size - 1).bit_length()
