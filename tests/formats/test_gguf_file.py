"""Opening GGUF files that the gguf package wrote, whole, split and damaged, and choosing among their names."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type

from qcompile import QCompileError
from qcompile.formats.external.gguf.file import open_gguf
from qcompile.formats.pretrained.gguf_names import choose

KINDS = {"experts": (Type.Q5_1, (2, 3, 64)), "table": (Type.BF16, (5, 8)), "norm": (Type.F32, (7,))}
METADATA = {"words": ["a", "", "é"], "scores": [0.5, -2.0], "is_on": True, "count": -3}


def write(path, architecture="llama", kinds=KINDS, metadata=METADATA, **settings):
    """Write a small file, and return the values of its tensors."""
    writer, values = gguf.GGUFWriter(path, architecture, **settings), {}
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, (kind, shape) in kinds.items():
        data = gguf.quantize(np.random.default_rng(0).normal(size=shape).astype(np.float32), kind)
        writer.add_tensor(name, data, raw_dtype=kind)
        values[name] = torch.tensor(gguf.dequantize(data, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


@pytest.mark.parametrize("split", [0, 1])
def test_a_file_opens_from_any_part_or_its_folder(tmp_path, split):
    values = write(tmp_path / "model.gguf", split_max_tensors=split)
    paths = [tmp_path, *tmp_path.iterdir()]
    write(tmp_path / "mmproj-model-f16.gguf", "clip")
    assert len(paths) == (4 if split else 2)
    for file in map(open_gguf, paths):
        assert METADATA.items() <= file.metadata.items() and list(file.tensors) == list(values)
        assert all(torch.equal(file.tensors[name].floats().float(), x) for name, x in values.items())
    rows = torch.tensor([4, 0, 1])
    assert torch.equal(file.tensors["experts"].packed(rows).dequantize(), values["experts"].flatten(0, 1)[rows])


def test_parts_that_are_missing_or_mismatched(tmp_path):
    write(tmp_path / "a.gguf", split_max_tensors=2)
    first, second = sorted(tmp_path.iterdir())
    content = second.read_bytes()
    write(tmp_path / "b.gguf", kinds=KINDS | {"more": KINDS["norm"]}, split_max_tensors=2)
    for replacement, message in {
        first.read_bytes(): "00002-of-00002.gguf does not fit its name: its header has split.no=0",
        (tmp_path / "b-00002-of-00002.gguf").read_bytes(): "00002-of-00002.gguf is a part of another model",
        content.replace(b"\4" + bytes(7) + b"norm", b"\5" + bytes(7) + b"table"): "hold 3 under 2 names",
    }.items():
        second.write_bytes(replacement)
        with pytest.raises(QCompileError, match=message):
            open_gguf(first)
    second.unlink()
    with pytest.raises(QCompileError, match=r"a-00002-of-00002\.gguf is missing"):
        open_gguf(first)
    with pytest.raises(QCompileError, match=r"split\.count=2"):
        open_gguf(first.rename(tmp_path / "renamed.gguf"))


@pytest.mark.parametrize(
    ("after", "skip", "form", "number", "message"),
    [
        (b"GGUF", 0, "<I", 1, "version 1 of GGUF"),
        (b"GGUF", 4, "<Q", 2**60, "more than the file holds: [0-9,]+ tensors"),
        (b"GGUF", 12, "<Q", 2**20, "1,048,576 metadata keys, which is more than any model has"),
        (b"GGUF", 20, "<Q", 2**63, "more than the file holds: .* a metadata key"),
        (b"architecture", 4, "<Q", 2**28, "more than a header may have: .* 'general.architecture'"),
        (b"words", 0, "<I", 99, "'words' has the unknown type 99"),
        (b"words", 4, "<I", 9, "nested arrays"),
        (b"words", 8, "<Q", 2**26, "67,108,864 items in the value of 'words'"),
        (b"scores", 8, "<Q", 2**62, "more than the file holds: .* 'scores'"),
        (b"experts", 0, "<I", 2**31, "dimensions for the tensor 'experts'"),
        (b"experts", 4, "<Q", 48, "which blocks of Q5_1 do not fill"),
        (b"experts", 12, "<Q", 2**63, "more than the file holds: the tensor 'experts'"),
        (b"experts", 28, "<I", Type.IQ2_XXS, "'experts' in the type IQ2_XXS, which is not read"),
        (b"experts", 28, "<I", 200, "the unknown type 200"),
        (b"experts", 32, "<Q", 2**64 - 1, "more than the file holds: the tensor 'experts'"),
        (b"norm", 16, "<Q", 0, "'norm' and 'experts' overlap"),
    ],
)
def test_a_false_header_is_refused_in_little_memory(tmp_path, after, skip, form, number, message):
    write(path := tmp_path / "model.gguf")
    start = path.read_bytes().index(after) + len(after) + skip
    with path.open("r+b") as file:
        file.seek(start)
        file.write(struct.pack(form, number))
        file.truncate(2**29)  # so that the file's size alone is no bound. It takes no space
    tracemalloc.start()
    try:
        with pytest.raises(QCompileError, match=rf"model\.gguf .*{message}"):
            open_gguf(path)
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
        path.unlink()


def test_a_file_cut_anywhere_is_refused(tmp_path):
    write(path := tmp_path / "model.gguf")
    content = path.read_bytes()
    for size in range(4, len(content) - 4, 3):  # the last four bytes are padding
        path.write_bytes(content[:size])
        with pytest.raises(QCompileError, match=r"model\.gguf is truncated"):
            open_gguf(path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"PK\3\4", "not a GGUF file"),
        ({"endianess": gguf.GGUFEndian.BIG}, "big-endian"),
        ({"architecture": "clip"}, "mmproj"),
        ({"metadata": {"general.type": "adapter"}}, "LoRA adapter"),
        ({"metadata": {"general.alignment": 0}}, "no power of two"),
    ],
)
def test_other_files_are_named(tmp_path, content, message):
    path = tmp_path / "model.gguf"
    path.write_bytes(content) if isinstance(content, bytes) else write(path, **content)
    with pytest.raises(QCompileError, match=message):
        open_gguf(path)


def test_a_tag_chooses_one_model():
    parts = [f"Q8_0/m-Q8_0-0000{index}-of-00002.gguf" for index in (1, 2)]
    names = ["m-q4_k_m.gguf", "m-UD-Q4_K_XL.gguf", "m-f16.IQ4_XS.GGUF", "m-BF16.gguf", "a.Q6_K.gguf", "b.Q6_K.gguf"]
    files = [*names, *parts, "mmproj-F16.gguf", "imatrix_m.gguf", "README.md"]
    for tag, name in zip(["Q4_K_M", "q4_k_xl", "IQ4_XS", "bf16", "a.Q6_K.gguf", "b.q6_k"], names, strict=True):
        assert choose(files, tag, "a/b") == [name]
    assert choose(files, "Q8_0", "a/b") == choose(parts[1:], None, "a/b") == parts
    choices = "Name one of BF16, IQ4_XS, Q4_K_M, Q8_0, UD-Q4_K_XL, a.Q6_K.gguf, b.Q6_K.gguf, as in 'a/b:"
    for tag in ("Q4_K", "F16", "mmproj-F16.gguf", None):
        with pytest.raises(QCompileError, match=choices):
            choose(files, tag, "a/b")
    with pytest.raises(QCompileError, match=r"several GGUF models named 'Q6_K'. Name one of a.Q6_K.gguf, b.Q6_K.gguf,"):
        choose(files, "Q6_K", "a/b")
    with pytest.raises(QCompileError, match=r"no GGUF model, only mmproj-F16\.gguf"):
        choose(["mmproj-F16.gguf"], None, "a/b")
