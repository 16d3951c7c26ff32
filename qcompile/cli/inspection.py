"""`qcompile inspect`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from qcompile.cli.flags import Json, Revision
from qcompile.cli.output import print_json, print_table
from qcompile.system.progress import note, progress


def inspect(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="An artifact, a quantized checkpoint or a GGUF file.")],
    *,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Draw each layer's error and outliers, as .png, .svg or .pdf."),
    ] = None,
    arch: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Build the Triton kernels for a GPU such as sm_90. None need be present."),
    ] = None,
    revision: Revision = None,
    json: Json = False,
) -> None:
    """Check an artifact, and print its report: every layer, the worst ones, and what was left alone."""
    from qcompile.cli.plot import save_plot
    from qcompile.formats.opening import open_quantized

    program, assets = open_quantized(folder, revision).read()
    if plot is not None:
        save_plot(program.report, plot.expanduser())
        note(f"Drew {plot}.")
    kernels = []
    if arch is not None:
        from qcompile.ir.split_model import programs_of
        from qcompile.runtime.gpu import kernel_resources
        from qcompile.runtime.gpu_specs import gpu_specs

        with progress("Building kernels"):
            layers, others = gpu_specs(programs_of(program))
            kernels = kernel_resources(layers, arch, others)

    origin = {name: value for name, value in assets.origin.items() if value}
    if json:
        built = {} if arch is None else {"arch": arch, "kernels": list(map(asdict, kernels))}
        print_json(program.report.to_dict() | {"source": None} | origin | built)
        return
    print(program.report)
    for name, value in origin.items():
        print(f"{name}: {value}")
    if arch is not None:
        print()
        rows = (
            (k.name, k.registers, k.spill_bytes, k.shared_bytes, "yes" if k.tensor_cores else "no") for k in kernels
        )
        print_table((f"kernel for {arch}", "registers", "spill bytes", "shared bytes", "tensor cores"), rows)
