"""`qcompile eval`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from qcompile.cli.flags import Json, ModelOrArtifact, Original, RecipeFlags, RunFlags
from qcompile.cli.output import print_json, print_table
from qcompile.errors import QCompileError
from qcompile.system.progress import note

if TYPE_CHECKING:
    from qcompile.calibration.samples import Sample
    from qcompile.cli.subject import Subject
    from qcompile.metrics import Accuracy, Comparison

_LENGTH = 512
_DATA = "Samples that were not used for calibration: any file or folder that --calibration takes."


def evaluate(
    model: ModelOrArtifact,
    data: Annotated[Path, typer.Option("--data", "--text", metavar="PATH", help=_DATA)],
    *,
    column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="The column that holds the text. Can be repeated.")
    ] = None,
    rows: Annotated[int, typer.Option(min=1, help="How many evenly spaced samples, or rows of a text, to score.")] = 16,
    length: Annotated[
        int | None, typer.Option(min=2, help=f"The most tokens in a row. Default: {_LENGTH}, or the model's context.")
    ] = None,
    original: Original = None,
    json: Json = False,
    recipe: RecipeFlags,
    run: RunFlags,
) -> None:
    """Score a quantized model against its float32 original, on your text, pictures, sound or tensors."""
    if not (data := data.expanduser()).exists():
        raise QCompileError(f"There is no file {str(data)!r}. Give --data a file or a folder of samples.")

    import torch

    from qcompile.calibration.samples import token_rows
    from qcompile.cli.subject import kernel_names, open_any
    from qcompile.metrics import accuracy, compare

    subject = open_any(model, recipe, run)
    source, reference = subject.original(original, torch.float32, run.start().device)
    samples = _samples(data, subject, reference, rows, length, column or [])
    result: Accuracy | Comparison
    if subject.language_model and all(texts := [token_rows(sample) for sample in samples]):
        scored = [row[keep] for ids, real in filter(None, texts) for row, keep in zip(ids, real, strict=True)]
        if all(len(row) < 2 for row in scored):
            raise QCompileError(f"{data} has fewer than 2 tokens, so there is nothing to predict. Give a longer text.")
        result = accuracy(reference, compiled := subject.build(), [row for row in scored if len(row)])
        header, table = _accuracy_table(result)
    else:
        result = compare(reference, compiled := subject.build(), samples)
        header, table = _comparison_table(result)
    if json:
        figures = {name: value for name, value in asdict(result).items() if value is not None}
        print_json(figures | {"original": source, "kernels": kernel_names(compiled)})
    else:
        print_table(header, table)


def _samples(
    path: Path, subject: "Subject", model: Any, count: int, length: int | None, columns: list[str]
) -> list["Sample"]:
    """Read `count` evenly spaced samples, and cut each text to `length` tokens."""
    from qcompile.calibration import files
    from qcompile.calibration.data import read_samples, text_rows
    from qcompile.calibration.samples import TOKEN_FIELDS, Sample, token_rows

    config = model.config.get_text_config() if hasattr(model.config, "get_text_config") else None
    context = max(0, getattr(config, "max_position_embeddings", 0) or 0)
    if length and context and length > context:
        raise QCompileError(f"--length {length} is past the model's context of {context}. Lower it.")
    if 0 < context < _LENGTH and not subject.language_model:  # an encoder such as RoBERTa counts positions from 2
        context = max(1, context - 2)
    length = length or min(_LENGTH, context or _LENGTH)
    takes_text = subject.language_model or getattr(model, "main_input_name", None) == "input_ids"
    if not files.holds_records(path):
        if not takes_text:
            raise QCompileError(f"{subject.name} takes no text. Give --data pictures, sound or tensors.")
        found, left_out = text_rows(path, subject.tokenizer(), count, length)
        samples = [Sample(f"{path}, row {number}", (x[None],), tokenized=True) for number, x in enumerate(found, 1)]
        if not samples:
            raise QCompileError(f"{path} has fewer than 2 tokens, so there is nothing to score. Give a longer text.")
    else:
        read = read_samples(path, subject.find_tokenizer(), model, subject.find_processor, columns, most_files=count)
        samples = [read[index * len(read) // min(count, len(read))] for index in range(min(count, len(read)))]
        notes = [sample.left_out for sample in read] + [f"{count} of {len(read):,} samples were taken"] * (
            len(read) > count
        )
        left_out = "; ".join(dict.fromkeys(filter(None, notes)))
    if left_out:
        note(f"{left_out}.")
    for index, sample in enumerate(samples):
        if not (takes_text and (rows := token_rows(sample))):
            continue
        ids, vocabulary = rows[0][rows[1]], model.get_input_embeddings().weight.shape[0]
        if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
            raise QCompileError(
                f"{sample.origin} has the id {int(outside[0])}, which {subject.name} lacks. Use its own tokenizer."
            )
        start = int(rows[1].any(0).int().argmax())  # after any padding on the left
        cut = {name: x[:, start : start + length] for name, x in sample.kwargs.items() if name in TOKEN_FIELDS}
        samples[index] = replace(sample, args=tuple(x[:, start : start + length] for x in sample.args), kwargs=cut)
    return samples


def _accuracy_table(result: "Accuracy") -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    return (f"{result.tokens:,} tokens", "quantized", "float32"), [
        ("KL divergence (nats)", f"{result.kl:.4f}", ""),
        ("top-1 agreement", f"{result.top1_agreement:.1%}", ""),
        ("perplexity", f"{result.perplexity:.2f}", f"{result.original_perplexity:.2f}"),
    ]


def _comparison_table(result: "Comparison") -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    figures = (
        ("KL divergence (nats)", result.kl, ".4f"),
        ("relative error", result.relative_error, ".4f"),
        (f"  worst: {result.worst_sample}", result.worst_error, ".4f"),
        ("top-1 agreement", result.top1_agreement, ".1%"),
        ("cosine similarity", result.cosine, ".5f"),
        ("same greedy answers", result.same_answers, "d"),
    )
    header = f"{result.samples:,} sample{'s' * (result.samples != 1)}", "quantized"
    return header, [(name, format(value, form)) for name, value, form in figures if value is not None]
