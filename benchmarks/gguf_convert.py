"""Run llama.cpp's converter on models that have no tokenizer. `gguf_families.py` starts this.

    python benchmarks/gguf_convert.py LLAMA_CPP FOLDER...

Each FOLDER gets `converted.gguf`, in float32. The converter needs the `gguf` package of its own checkout, so this is a
process of its own.
"""

import json
import sys
from pathlib import Path

sys.path[:0] = [sys.argv[1], f"{sys.argv[1]}/gguf-py"]

import conversion  # noqa: E402
import gguf  # noqa: E402


def without_vocabulary(converter, size):
    converter = getattr(converter, "impl", converter)  # some classes only forward to another

    def set_vocab():
        converter.gguf_writer.add_tokenizer_model("none")
        converter.gguf_writer.add_vocab_size(size)

    converter.set_vocab = set_vocab


for folder in map(Path, sys.argv[2:]):
    config = json.loads((folder / "config.json").read_text())
    size = config.get("text_config", config)["vocab_size"]  # Gemma's class trims its table to the tokenizer's length
    (folder / "tokenizer.json").write_text(json.dumps({"model": {"vocab": [0] * size}, "added_tokens": []}))
    kind = conversion.get_model_class(config["architectures"][0])
    kind.no_mtp = True
    converter = kind(folder, gguf.LlamaFileType.ALL_F32, folder / "converted.gguf", eager=True)
    converter.hparams = config | converter.hparams  # with the older names that transformers has dropped
    without_vocabulary(converter, size)
    converter.write()
