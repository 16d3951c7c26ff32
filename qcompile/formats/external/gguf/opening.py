"""Read a GGUF model whole: its weights, its tokenizer, and what it says of its origin."""

from pathlib import Path
from typing import Any

from qcompile.formats.assets import Assets
from qcompile.formats.external.gguf import reader
from qcompile.formats.external.gguf.file import open_gguf
from qcompile.formats.external.gguf.general import with_general
from qcompile.formats.external.gguf.tokenizer import with_a_stop, with_vocabulary
from qcompile.formats.pretrained.loading import with_tokenizer
from qcompile.ir.program import Program


def read(path: Path, name: str, tokenizer: Any) -> tuple[Program, Assets]:
    """Error messages call the model `name`. A `tokenizer` replaces the file's."""
    program, assets = reader.read(file := open_gguf(path), name)
    complete = with_vocabulary(assets, file.metadata, builds_tokenizer=tokenizer is None)
    for skip in complete.left_out[len(assets.left_out) :]:
        program.report.skip(skip.what, skip.why)
    if tokenizer is not None:
        complete = with_a_stop(with_tokenizer(complete, tokenizer))
    return program, with_general(complete, file.metadata)
