"""`qcompile export`."""

from typing import Annotated

import typer

from qcompile.cli.flags import Revision, Tokenizer
from qcompile.formats.external import WRITERS
from qcompile.system.progress import note


def export(
    model: Annotated[
        str,
        typer.Argument(metavar="MODEL", help="An artifact, a quantized checkpoint or a GGUF file: path or hub id."),
    ],
    *,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="PATH", help="A new or empty folder, or a new .gguf file.")
    ],
    format: Annotated[str, typer.Option(metavar="NAME", help=f"{', '.join(WRITERS)} or aoti.")],
    tensor_parallel: Annotated[int, typer.Option(help="Check that the model can be split across this many GPUs.")] = 1,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="g_idx, hadamard, global_scales or interleaved, which readers may ignore; no_vocabulary. Repeatable.",
        ),
    ] = None,
    revision: Revision = None,
    tokenizer: Tokenizer = None,
) -> None:
    """Write a quantized model in another tool's format, exactly or not at all."""
    from qcompile import api

    api.convert(
        model,
        output,
        format,
        tensor_parallel=tensor_parallel,
        allow=allow or (),
        revision=revision,
        tokenizer=tokenizer,
    )
    note(f"Exported to {output}.")
