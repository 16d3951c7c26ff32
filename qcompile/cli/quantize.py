"""`qcompile quantize`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from qcompile.cli.flags import Json, RecipeFlags, RunFlags
from qcompile.cli.output import print_json
from qcompile.errors import QCompileError
from qcompile.system.collector import gc_paused
from qcompile.system.progress import note

# transformers imports these wherever they are installed, which takes a second. Only quantized checkpoints need them.
_OTHER_QUANTIZERS = ("hqq", "torchao")


def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A transformers model: its hub id or folder.")],
    *,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="DIR", help="Where to save. Only an artifact there is ever replaced."),
    ] = None,
    dry_run: Annotated[
        bool,
        typer.Option(
            "--dry-run", help="Check everything and print the plan, size, memory and time. Nothing is written."
        ),
    ] = False,
    json: Json = False,
    recipe: RecipeFlags,
    run: RunFlags,
) -> None:
    """Quantize a model, and save it as an artifact. Run it again to resume."""
    if not output and not dry_run:
        raise QCompileError("There is nowhere to save the model. Pass -o DIR, or --dry-run.")

    needless = (*_OTHER_QUANTIZERS, *["triton"] * (dry_run and run.kernels != "triton"))  # a plan builds no kernel
    for name in () if "torch" in sys.modules else needless:  # in a process of its own
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]  # which makes it look absent
    with gc_paused(freeze=True):
        from qcompile import api
        from qcompile.cli.subject import compile_arguments
        from qcompile.formats.artifact import check_destination
        from qcompile.formats.pretrained.loading import open_pretrained
        from qcompile.frontend.calls import is_language_model

        if output:
            check_destination(output)
        arguments = compile_arguments(model, recipe, run, run.start(), "self")
        is_for_export = recipe.target not in (None, "aoti") and not dry_run  # which may be refused before the download
        opened = model if is_for_export else open_pretrained(model, recipe.revision, shapes_only=dry_run)
    if isinstance(opened, str):
        arguments["revision"] = recipe.revision
    elif not is_language_model(opened):  # it cannot write its own data
        arguments |= recipe.arguments("none")
    if dry_run or not output:
        report = api.plan(opened, **arguments, output=Path(output or ".").expanduser())
    elif (report := api.compile_to(output, opened, **arguments)) is None:  # type: ignore[assignment]
        return  # another rank has written it
    if json:
        print_json(report.to_dict())
    else:
        print(report if dry_run else report.summary())
    note("This was a dry run: nothing was written." if dry_run else f"Saved to {output}.")
