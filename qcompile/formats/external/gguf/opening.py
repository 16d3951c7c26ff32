"""Read a GGUF model whole: its weights, its tokenizer, and what it says of its origin."""

from pathlib import Path

from qcompile.formats.assets import Assets
from qcompile.formats.external.gguf import reader
from qcompile.formats.external.gguf.file import open_gguf
from qcompile.formats.external.gguf.general import with_general
from qcompile.formats.external.gguf.tokenizer import with_vocabulary
from qcompile.ir.program import Program


def read(path: Path, name: str, builds_tokenizer: bool) -> tuple[Program, Assets]:
    """Error messages call the model `name`."""
    program, assets = reader.read(file := open_gguf(path), name)
    complete = with_vocabulary(assets, file.metadata, builds_tokenizer=builds_tokenizer)
    for skip in complete.left_out[len(assets.left_out) :]:
        program.report.skip(skip.what, skip.why)
    return program, with_general(complete, file.metadata)
