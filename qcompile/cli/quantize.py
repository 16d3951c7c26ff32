"""`qcompile quantize`."""

from typing import Annotated

import typer

from qcompile.cli.flags import Json, RecipeFlags, RunFlags
from qcompile.cli.output import print_json, tell
from qcompile.errors import QCompileError


def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A transformers model: its hub id or folder.")],
    *,
    output: Annotated[
        str | None,
        typer.Option("--output", "-o", metavar="DIR", help="Where to save. Only an artifact there is ever replaced."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check everything and print the plan. Nothing is quantized or written.")
    ] = False,
    json: Json = False,
    recipe: RecipeFlags,
    run: RunFlags,
) -> None:
    """Quantize a model, and save it as an artifact."""
    if not output and not dry_run:
        raise QCompileError("There is nowhere to save the model. Pass -o DIR, or --dry-run.")

    from qcompile import api
    from qcompile.cli.subject import compile_arguments
    from qcompile.formats.artifact import check_destination

    if output:
        check_destination(output)
    arguments = compile_arguments(recipe, run, run.start(), "self")
    if dry_run or not output:
        report = api.plan(model, **arguments)
    else:
        compiled = api.compile(model, **arguments, inplace=True)
        compiled.save(output)
        report = compiled.report
    if json:
        print_json(report.to_dict())
    else:
        print(report if dry_run else report.summary())
    tell("This was a dry run: nothing was written." if dry_run else f"Saved to {output}.")
