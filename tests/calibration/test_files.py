"""Calibration files as people save them, and errors that say where a file goes wrong."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from tokenizer import ids_of, tiny_tokenizer

from qcompile import QCompileError
from qcompile.calibration import data
from qcompile.calibration.data import read_samples, text_rows

TOKENIZER = tiny_tokenizer()
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes?"}]
RECORDS = [{"text": "one\ntwo", "id": 1}, {"messages": CHAT}, {"input_ids": [5, 6, 7]}, {"text": "caf\u00e9\u2028x"}]
EXPECTED = [
    [1, *ids_of("one\ntwo")],
    [1, *ids_of("[user]Hi\n[assistant]Yes?\n")],
    [5, 6, 7],
    [1, *ids_of("caf\u00e9\u2028x")],
]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
ARRAY = json.dumps(RECORDS, indent=2)


def read(path, content=None):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [sample.tensors()[0][0].tolist() for sample in read_samples(path, TOKENIZER)]


HABITS = {
    "plain": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\t\n"),
    "no last newline": lambda text: text.rstrip("\n"),
}


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize(("name", "text"), [("a.jsonl", LINES), ("a.json", ARRAY), ("A.JSON", LINES)])
def test_records_read_the_same_however_they_are_saved(tmp_path, name, text, habit):
    assert read(tmp_path / name, HABITS[habit](text)) == EXPECTED


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_joined_files_keep_their_marks(tmp_path, name):
    assert read(tmp_path / name, ("\ufeff" + LINES) * 2) == EXPECTED * 2


@pytest.mark.parametrize("habit", ["plain", "byte-order mark", "CRLF", "CR"])
def test_text_reads_the_same_however_it_is_saved(tmp_path, habit):
    assert read(tmp_path / "a.txt", HABITS[habit]("one\n\ntwo\n")) == [ids_of("one\n\ntwo\n")]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (["a", "", None, "b"], [[1, *ids_of("a")], [1, *ids_of("b")]]),
        ({"text": ["a", "b"]}, [[1, *ids_of("a")], [1, *ids_of("b")]]),
        (CHAT, EXPECTED[1:2]),
        ([CHAT, CHAT], EXPECTED[1:2] * 2),
        ([[5, 6], [7]], [[5, 6], [7]]),
    ],
)
def test_json_may_hold_bare_texts_chats_and_ids(tmp_path, content, expected):
    assert read(tmp_path / "a.json", json.dumps(content)) == expected


def test_parquet_rows_may_mix_kinds_and_leave_fields_null(tmp_path):
    columns = {name: [record.get(name) for record in [*RECORDS, {}]] for name in ("text", "messages", "input_ids")}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet", row_group_size=2)
    assert read(tmp_path / "a.parquet") == EXPECTED


def test_a_field_that_parquet_filled_with_null_is_absent_from_a_message(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.name if m.name is defined else m.role }}{% endfor %}"
    chat = [CHAT[0] | {"name": "Al"}, CHAT[1]]
    pyarrow.parquet.write_table(pyarrow.table({"messages": [chat]}), tmp_path / "a.parquet")
    assert read_samples(tmp_path / "a.parquet", tokenizer)[0].args[0].tolist() == [ids_of("Alassistant")]


def test_a_long_text_gives_evenly_spaced_whole_rows(tmp_path):
    text = "".join(f"{number:05} " for number in range(1000))
    (path := tmp_path / "a.txt").write_text(text)
    ids = ids_of(text)
    for length, count in ((64, 8), (64, 93), (50, 7), (512, 11)):
        whole = [ids[start : start + length] for start in range(0, len(ids) - length + 1, length)]
        rows, left_out = text_rows(path, TOKENIZER, count, length)
        assert [row.tolist() for row in rows] == whole[:: len(whole) // count][:count]
        assert f"{count} evenly spaced rows of {length} tokens" in left_out
    assert [token for row in read(path) for token in row] == ids


def test_a_long_file_is_read_only_as_far_as_the_limit_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(data, "MAX_RECORDS", 3)
    (path := tmp_path / "a.jsonl").write_text('"a"\n' * 5 + "not JSON")
    samples = read_samples(path, TOKENIZER)
    assert len(samples) == 3 and "a.jsonl, line 4, after 3 records" in samples[-1].left_out


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '"a"\n\n{"text": "b",}\n', "line 3: this is not JSON"),
        ("a.jsonl", '"a"\n{"text": "b\n', "line 2: this is not JSON"),
        ("a.jsonl", ARRAY, "line 1: this is not JSON.*unless the file is named .json"),
        ("a.json", '[\n"a",\n{\'text\': "b"}\n]', "line 3: this is not JSON"),
        ("a.json", '[\n"a",\n\n{"body": 7}\n]', r"line 4: no column holds text.*\['body'\]"),
        ("a.jsonl", '"a"\n{"a": "b", "c": "d"}', r"line 2: the text may be in any of \['a', 'c'\]"),
        ("a.jsonl", '"a"\n{"text": 5}', "line 2: 'text' must be a string"),
        ("a.jsonl", '{"messages": "hello"}', "line 1: 'messages' must be a list"),
        ("a.jsonl", '{"messages": [{"speaker": "human", "value": "a"}]}', "line 1: each message needs a 'role'"),
        ("a.jsonl", '{"messages": [{"role": "cat", "content": "a"}]}', "line 1: .*template refuses.*unknown role"),
        ("a.jsonl", '{"input_ids": [1, "a"]}', "line 1: .* is not an array of numbers"),
        ("a.jsonl", '{"input_ids": [1, 99999999999999999999]}', "line 1: .* is not an array of numbers"),
        ("a.jsonl", '"a"\n7.5', "line 2: a value of type float is not a sample"),
        ("a.jsonl", '"\\ud83d"', "line 1: .* is half of a character"),
        ("a.jsonl", '"a"\n' + "[" * 100_000, "line 2: .*nested too deeply"),
        ("a.json", "[" * 100_000, "line 1: .*nested too deeply"),
        ("a.jsonl", '"a"\n"caf\xe9"'.encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.txt", "a\nb\ncaf\xe9".encode("cp1252"), "line 3: this is not UTF-8"),
        ("a.txt", "text".encode("utf-16"), "line 1: this is not UTF-8"),
        ("a.json", '["a"]'.encode("utf-16-le"), "line 1: there is a NUL, as in UTF-16"),
        ("a.txt", "\ufeff \r\n", "is empty"),
        ("a.json", "[]", "is empty"),
        ("a.jsonl", '{"text": ""}\n', "is empty"),
        ("a.parquet", "text\na\n", "cannot be read as Parquet"),
        ("a.xlsx", "text\na\n", r"must end in \.txt, \.md, \.json"),
        ("a.csv.gz", "text\na\n", "cannot be read: Not a gzipped file"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-20], "cannot be read: Compressed file ended"),
        ("a.csv", 'text\na\n"b\nc\n', "line 3: a quote is out of place"),
        ("a.csv", "text\na\nb, c\n", "line 3: it has 2 cells, and the first row names 1"),
        ("a.csv", "text,text\na,b\n", "line 1: two columns are named 'text'"),
        ("a.csv", "text\ncaf\xe9".encode("cp1252"), "line 2: this is not UTF-8"),
        ("a.tsv", "text\n", "is empty"),
        ("a.json", '["a"\n"b"]', "line 2: this is not JSON"),
        ("a.json", '["a",\n', "line 2: this is not JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_names_the_file_the_line_and_the_cause(tmp_path, name, content, message):
    with pytest.raises(QCompileError, match=f"{name}.*{message}"):
        read(tmp_path / name, content)


def test_a_parquet_error_names_the_row(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"sentence": [1]}), tmp_path / "a.parquet")
    with pytest.raises(QCompileError, match=r"a\.parquet, row 1: no column holds text.*'sentence'"):
        read(tmp_path / "a.parquet")


@pytest.mark.parametrize("name", ["missing.txt", "A sentence that was meant as text. " * 50, "\0"])
def test_a_string_that_is_no_file_is_an_error(name):
    with pytest.raises(QCompileError, match="There is no calibration file"):
        read_samples(name, TOKENIZER)
