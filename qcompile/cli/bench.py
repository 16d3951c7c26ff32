"""`qcompile bench`."""

import tempfile
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from qcompile.cli.flags import Json, ModelOrArtifact, Original, RecipeFlags, RunFlags
from qcompile.cli.output import print_json, print_table
from qcompile.errors import QCompileError
from qcompile.system.progress import note

if TYPE_CHECKING:
    from qcompile.cli.measure import Speed

_PROMPT_TOKENS, _NEW_TOKENS = 512, 128


def bench(
    model: ModelOrArtifact,
    *,
    prompt_tokens: Annotated[
        int | None, typer.Option(min=1, help=f"To prefill. Default: {_PROMPT_TOKENS}, or what the context holds.")
    ] = None,
    new_tokens: Annotated[
        int | None, typer.Option(min=1, help=f"To decode. Default: {_NEW_TOKENS}, or what the context holds.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences at a time.")] = 1,
    repeats: Annotated[int, typer.Option(min=1, help="Timed runs, of which the median is shown.")] = 3,
    original: Original = None,
    alone: Annotated[bool, typer.Option("--alone", help="Do not run the 16-bit model.")] = False,
    json: Json = False,
    recipe: RecipeFlags,
    run: RunFlags,
) -> None:
    """Measure decode and prefill speed, memory traffic, peak memory and size, beside the 16-bit model."""
    if alone and original:
        raise QCompileError("--alone runs no original. Leave out --original, or --alone.")

    import torch

    from qcompile.cli import measure
    from qcompile.cli.subject import open_subject
    from qcompile.formats import artifact
    from qcompile.system.threads import thread_count

    subject = open_subject(model, recipe, run)
    context = subject.limits.context
    work = measure.Work(
        _token_count(context, 1, "--prompt-tokens", prompt_tokens, _PROMPT_TOKENS),
        _token_count(context, 2, "--new-tokens", new_tokens, _NEW_TOKENS),
        batch,
        repeats,
        subject.limits.vocabulary,
    )
    source = None if alone else subject.original(original, "auto", torch.device("cpu"))[0]  # fails now, if it will

    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # Windows may keep files that are open
        if not artifact.is_artifact(folder := model):
            subject.build().save(folder := scratch)
        program = artifact.load(folder)[0]
        speeds = {"quantized": measure.isolated("Timing the quantized model", measure.quantized, folder, work, run)}
    if source:
        dtype = program.dtype if program.dtype is torch.float16 else torch.bfloat16
        speeds["original"] = measure.isolated("Timing the 16-bit model", measure.original, source, dtype, work, run)
    device, threads = run.start().device, thread_count()
    limit = measure.bandwidth(device)

    if json:
        machine = {"device": str(device), "threads": threads, "limit_bytes_per_second": limit}
        print_json(machine | asdict(work) | {name: asdict(speed) for name, speed in speeds.items()})
    else:
        _print(list(speeds.values()), work.new_tokens, work.prompt_tokens, limit)
        note(f"On {device} with {threads} threads and a batch of {batch}; the median of {repeats} runs.")


def _token_count(context: int | None, besides: int, flag: str, given: int | None, default: int) -> int:
    """The flag's value or its default, checked to leave room in the context for `besides` more tokens."""
    if context is None:
        return given or default
    if (given or 1) + besides > context:
        raise QCompileError(
            f"{flag} {given} does not fit the model's context of {context}. The most is {context - besides}."
        )
    return given or min(default, context - besides)


def _print(speeds: list["Speed"], new_tokens: int, prompt_tokens: int, limit: float | None) -> None:
    figures = {
        f"decode {new_tokens}, tokens/s": [speed.decode_tokens_per_second for speed in speeds],
        f"prefill {prompt_tokens}, tokens/s": [speed.prefill_tokens_per_second for speed in speeds],
        "weights read in decoding, GB/s": [speed.bytes_per_second / 1e9 for speed in speeds],
    }
    if limit:
        figures[f"% of the machine's {limit / 1e9:.1f} GB/s"] = [100 * x.bytes_per_second / limit for x in speeds]
    figures["peak memory, MB"] = [speed.peak_bytes / 1e6 for speed in speeds]
    figures["size, MB"] = [speed.bytes / 1e6 for speed in speeds]
    header = ["", *(speed.runs_on for speed in speeds), "ratio"][: 2 * len(speeds)]
    rows = (
        [name, *(f"{value:,.1f}" for value in values), *(f"{values[0] / other:.2f}" for other in values[1:])]
        for name, values in figures.items()
    )
    print_table(header, rows)
