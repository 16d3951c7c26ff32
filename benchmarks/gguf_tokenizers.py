"""Compare the tokenizers that are made from GGUF files with llama.cpp's recorded tokens.

    python benchmarks/gguf_tokenizers.py LLAMA_CPP/models

That folder has vocabularies, each with texts (`.inp`) and the ids that llama.cpp's tests expect of them (`.out`).
"""

import sys
import time
import warnings
from pathlib import Path

from qcompile.formats.assets import Assets, json_bytes
from qcompile.formats.external.gguf.file import open_gguf
from qcompile.formats.external.gguf.tokenizer import with_vocabulary

SEPARATOR = "\n__ggml_vocab_test__\n"


def main(folder):
    warnings.simplefilter("ignore")
    for texts in sorted(folder.glob("*.gguf.inp")):
        start, path = time.process_time(), texts.with_suffix("")
        metadata = open_gguf(path).metadata
        config = json_bytes({"vocab_size": len(metadata["tokenizer.ggml.tokens"])})
        assets = with_vocabulary(Assets({"config.json": config}), metadata, builds_tokenizer=True)
        if assets.left_out:
            print(f"{path.stem}: left out, since {assets.left_out[0].why}")
            continue
        seconds, tokenizer = time.process_time() - start, assets.tokenizer()
        cases = texts.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        expected = [list(map(int, line.split())) for line in texts.with_suffix(".out").read_text().splitlines()]
        same = sum(tokenizer.encode(x, add_special_tokens=False) == ids for x, ids in zip(cases, expected, strict=True))
        print(f"{path.stem}: {same} of {len(cases)} texts have the same ids; read in {seconds:.1f} s of CPU")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
