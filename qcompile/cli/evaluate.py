"""`qcompile eval`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from qcompile.cli.flags import Json, ModelOrArtifact, Original, RecipeFlags, RunFlags
from qcompile.cli.output import print_json, print_table
from qcompile.errors import QCompileError
from qcompile.system.progress import note

_LENGTH = 512


def evaluate(
    model: ModelOrArtifact,
    text: Annotated[
        Path, typer.Option("--text", "--data", metavar="FILE", help="UTF-8 text that was not used for calibration.")
    ],
    *,
    rows: Annotated[int, typer.Option(min=1, help="How many evenly spaced rows of the text to score.")] = 16,
    length: Annotated[
        int | None, typer.Option(min=2, help=f"Tokens a row. Default: {_LENGTH}, or the model's context.")
    ] = None,
    original: Original = None,
    json: Json = False,
    recipe: RecipeFlags,
    run: RunFlags,
) -> None:
    """Score a quantized model against its float32 original: KL divergence, top-1 agreement and perplexity."""
    if not (text := text.expanduser()).is_file():
        raise QCompileError(f"There is no file {str(text)!r}. Give --text a file of plain text.")

    import torch

    from qcompile.calibration.data import text_rows
    from qcompile.calibration.files import holds_records
    from qcompile.cli.subject import kernel_names, open_subject
    from qcompile.metrics import accuracy

    if holds_records(text):
        raise QCompileError(f"{text} holds records, and eval scores running text. Give a plain text file.")
    subject = open_subject(model, recipe, run)
    context, vocabulary = subject.limits.context, subject.limits.vocabulary
    if length and context and length > context:
        raise QCompileError(f"--length {length} is past the model's context of {context}. Lower it.")
    scored, left_out = text_rows(text, subject.tokenizer(), rows, length or min(_LENGTH, context or _LENGTH))
    if sum(map(len, scored)) < 2:
        raise QCompileError(f"{text} has fewer than 2 tokens, so there is nothing to predict. Give a longer text.")
    if (largest := int(torch.cat(scored).max())) >= vocabulary:
        raise QCompileError(f"The tokenizer gives the id {largest}, which {model} lacks. Use the model's own.")
    source, reference = subject.original(original, torch.float32, run.start().device)

    compiled = subject.build()
    result = accuracy(reference, compiled, scored)
    if left_out:
        note(f"{left_out}.")
    if json:
        print_json(asdict(result) | {"original": source, "kernels": kernel_names(compiled)})
        return
    table = [
        ("KL divergence (nats)", f"{result.kl:.4f}", ""),
        ("top-1 agreement", f"{result.top1_agreement:.1%}", ""),
        ("perplexity", f"{result.perplexity:.2f}", f"{result.original_perplexity:.2f}"),
    ]
    print_table((f"{result.tokens:,} tokens", "quantized", "float32"), table)
