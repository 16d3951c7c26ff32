"""Data sets in their usual layouts, from files and from memory, give the text that the model would see."""

import csv
import gzip
import io
import json
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import language_model
from tokenizer import ids_of, tiny_tokenizer
from torch import nn
from torch.utils.data import DataLoader

import qcompile
from qcompile import QCompileError
from qcompile.calibration import json_stream
from qcompile.calibration.data import read_samples
from qcompile.cli.flags import RecipeFlags

TOKENIZER = tiny_tokenizer()
TOOL_TOKENIZER = tiny_tokenizer()
TOOL_TOKENIZER.chat_template = (
    "<s>{% if tools %}tools={{ tools | tojson }}{% endif %}{% for x in documents or () %}doc={{ x.text }}{% endfor %}"
    "{% if think %}think{% endif %}{% for m in messages %}[{{ m.role }}]{{ m.content or '' }}"
    "{% for x in m.tool_calls or () %}{{ x.function.name }}({{ x.function.arguments | tojson }}){% endfor %}"
    "{% endfor %}"
)


def rows(calibration, tokenizer=TOKENIZER, **settings):
    return [sample.tensors()[0][0].tolist() for sample in read_samples(calibration, tokenizer, **settings)]


def texts(*strings):
    return [[1, *ids_of(text)] for text in strings]


def table(records, **dialect):
    writer = csv.DictWriter(file := io.StringIO(), list(records[0]), **dialect)
    writer.writeheader()
    writer.writerows({k: x if isinstance(x, str) else json.dumps(x) for k, x in row.items()} for row in records)
    return file.getvalue()


def sources(records, folder):
    """The same records in every kind of file and table."""
    lines = "".join(json.dumps(record) + "\n" for record in records)
    files = {"a.json": json.dumps(records), "b.json": json.dumps({"version": 1, "data": records})}
    files |= {"a.jsonl": lines, "a.NDJSON": lines, "a.csv": table(records), "a.tsv": table(records, delimiter="\t")}
    pyarrow.parquet.write_table(arrow := pyarrow.Table.from_pylist(records), parquet := io.BytesIO())
    for name, content in {**{x: text.encode() for x, text in files.items()}, "a.parquet": parquet.getvalue()}.items():
        (folder / name).write_bytes(content)
        (folder / f"{name}.GZ").write_bytes(gzip.compress(content))
        yield from (folder / name, folder / f"{name}.GZ")
    yield from (records, iter(records), arrow, pytest.importorskip("pandas").DataFrame(records))
    yield pytest.importorskip("datasets").Dataset.from_list(records)


def turn(role, content):
    return {"role": role, "content": content}


HELLO = "[user]Hi\n[assistant]Yes?\n"
SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes?"}]
LAYOUTS = {
    "text": ({"id": "a", "text": 'one, "two"\n\tthree'}, 'one, "two"\n\tthree'),
    "a lone column": ({"idx": 7, "sentence": "Hi", "label": "good"}, "Hi"),
    "ShareGPT": ({"id": "a", "conversations": SHAREGPT}, HELLO),
    "ShareGPT with a system": ({"conversations": SHAREGPT, "system": "Be"}, "[system]Be\n" + HELLO),
    "WildChat": ({"conversation": [turn("user", "Hi"), turn("assistant", "Yes?")]}, HELLO),
    "Alpaca": ({"instruction": "Add", "input": "1 2", "output": "3"}, "[user]Add\n\n1 2\n[assistant]3\n"),
    "Alpaca with no input": ({"instruction": "Hi", "input": "", "output": "Yes?"}, HELLO),
    "Alpaca with a history": ({"instruction": "Hi", "output": "Yes?", "history": [["Hi", "Yes?"]]}, HELLO * 2),
    "Dolly": ({"instruction": "Hi", "context": "", "response": "Yes?", "category": "chat"}, HELLO),
    "a completion": ({"prompt": "The sky is", "completion": " blue."}, "The sky is blue."),
    "a completion of a chat": ({"prompt": [turn("user", "Hi")], "completion": [turn("assistant", "Yes?")]}, HELLO),
    "a response": ({"prompt": "Hi", "response": "Yes?"}, HELLO),
    "parts": ({"messages": [turn("user", [{"type": "text", "text": x} for x in "ab"])]}, "[user]a\nb\n"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_the_same_from_every_source(layout, tmp_path):
    record, text = LAYOUTS[layout]
    for source in sources([record] * 2, tmp_path):
        assert rows(source) == texts(text, text), source


def test_instructions_may_come_in_batches_and_are_plain_text_for_a_model_with_no_template():
    records = [{"instruction": "Add", "input": "1 2", "output": "3"}, {"instruction": "Hi", "input": "", "output": "!"}]
    for source in (records, DataLoader(records, batch_size=2)):
        assert rows(source, tiny_tokenizer(chat=False)) == texts("Add\n\n1 2\n\n3", "Hi\n\n!")


def tool(name, argument):
    return {"type": "function", "function": {"name": name, "parameters": {argument: {"type": "string"}}}}


TOOLS = [tool("weather", "city"), tool("time", "zone")]
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
QUOTED = CALL | {"arguments": json.dumps(CALL["arguments"])}
ASKED, RESULT = turn("user", "Rain?"), turn("tool", "no")
TOOL_CHAT = [ASKED, turn("assistant", None) | {"tool_calls": [{"type": "function", "function": CALL}]}, RESULT]


@pytest.mark.parametrize(
    "record",
    [
        {"messages": TOOL_CHAT, "tools": TOOLS},
        {"messages": TOOL_CHAT, "tools": json.dumps(TOOLS)},
        {"messages": [ASKED, {"role": "assistant", "tool_calls": [{"function": QUOTED}]}, RESULT], "tools": TOOLS},
        {
            "messages": [ASKED, {"role": "assistant", "function_call": QUOTED}, RESULT],
            "functions": [x["function"] for x in TOOLS],
        },
        {
            "conversations": [
                {"from": role, "value": value}
                for role, value in (("human", "Rain?"), ("function_call", json.dumps(CALL)), ("observation", "no"))
            ],
            "tools": json.dumps(TOOLS),
        },
    ],
)
def test_a_chat_keeps_its_tools_and_calls(record, tmp_path):
    expected = TOOL_TOKENIZER.apply_chat_template(TOOL_CHAT, tools=TOOLS, return_dict=False)
    assert len(expected) > len(json.dumps(TOOLS))
    for source in sources([record], tmp_path):
        assert rows(source, TOOL_TOKENIZER) == [expected], source


def test_a_chat_keeps_its_documents_and_the_templates_settings(tmp_path):
    record = {"messages": [ASKED], "documents": [{"text": "Dry"}], "chat_template_kwargs": {"think": True}}
    for source in sources([record], tmp_path):
        assert rows(source, TOOL_TOKENIZER) == texts("doc=Drythink[user]Rain?"), source
    with pytest.raises(QCompileError, match=r"calibration\[0\]: 'tools' must be a list, or the JSON of one"):
        rows([{"messages": [ASKED], "tools": "weather"}], TOOL_TOKENIZER)


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffid,text\r\n1,"a, b"\r\n2,"c\r\nd"\r\n',
        'ID;Text ;;\n1;a, b;;\n;;;\n\n2;"c\nd"',
        '\n,,\nid, text\n1, "a, b"\n2, "c\nd"\n3\n',
        ',body,date\n0,"a, b",2024-01-02\n1,"c\nd",\n',
        'text\n"a, b"\n"c\nd"\n',
        'sep=;\r\nid;text\r\n1;a, b\r\n2;"c\nd"\r\n',
    ],
)
def test_a_table_reads_the_same_however_it_is_saved(tmp_path, content):
    for name in ("a.csv", "A.TSV")[: 1 + (not content.startswith("text"))]:
        (tmp_path / name).write_bytes(content.encode())
        assert rows(tmp_path / name) == texts("a, b", "c\nd")


def test_markdown_is_running_text_and_a_cell_may_be_long(tmp_path):
    (tmp_path / "a.md.gz").write_bytes(gzip.compress(b"# A\r\n"))
    assert rows(tmp_path / "a.md.gz") == [ids_of("# A\n")]
    (tmp_path / "a.csv").write_text(f"page,text\n{'x' * 200_000},a\n")
    assert rows(tmp_path / "a.csv") == texts("a")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "Survey,,\nid,text,score\n1,a,2\n",
            r"line 2: it has 3 cells, and the first row names 1 columns, \['Survey'\]",
        ),
        ("The first text.\nThe second.\n", "line 2: 'The first text.' may be a title or a text"),
        ("id,score\n1,2\n", r"line 2: no column holds text. The columns are \['id', 'score'\]"),
    ],
)
def test_a_table_whose_first_row_may_not_be_its_names_is_refused(tmp_path, content, message):
    (tmp_path / "a.csv").write_text(content)
    with pytest.raises(QCompileError, match=message):
        rows(tmp_path / "a.csv")


def test_an_ambiguous_table_says_how_to_choose_and_the_choice_is_used(tmp_path):
    records = [{"id": 1, "title": "Ab", "body": "Longer"}]
    message = (
        r"any of \['title', 'body'\].*\['id', 'title', 'body'\].*calibration_column='body'.*--calibration-column 'body'"
    )
    for source in sources(records, tmp_path):
        with pytest.raises(QCompileError, match=message):
            rows(source)
    for source in sources(records, tmp_path):
        assert rows(source, columns=["title", "Body"]) == texts("Ab\n\nLonger"), source
    with pytest.raises(QCompileError, match=r"no column 'bdy'\. The columns are \['id', 'title', 'body'\]"):
        rows(records, columns=["bdy"])
    flags = RecipeFlags(
        calibration=str(tmp_path / "a.csv"), calibration_column=["body"], method="gptq", rotate=["none"]
    )
    model = language_model(num_hidden_layers=1)
    made = qcompile.compile(model, tokenizer=TOKENIZER, kernels="reference", **flags.arguments("none"))
    assert made.report.calibration_tokens == len("Longer") + 1
    with pytest.raises(QCompileError, match="--calibration-column chooses among a file's columns"):
        RecipeFlags(calibration_column=["body"]).arguments("self")


def test_the_first_record_settles_the_column_and_the_report_names_it():
    samples = read_samples([{"id": "1", "body": "a"}, {"id": "", "body": "42"}], TOKENIZER)
    assert [sample.args[0][0].tolist() for sample in samples] == texts("a", "42")
    assert "only 'body' was read" in samples[0].left_out


def test_an_encoding_keeps_the_other_inputs_that_the_model_names():
    class Layout(nn.Module):
        def forward(self, input_ids, bbox=None): ...

    row = {"input_ids": [4, 5], "bbox": [[0, 1], [2, 3]], "embedding": [0.5]}
    (sample,) = read_samples([row], None, Layout())
    assert not sample.is_text
    torch.testing.assert_close(sample.kwargs, {name: torch.tensor([row[name]]) for name in ("input_ids", "bbox")})


@pytest.mark.parametrize("layout", ["[{}]", '{{"text": [{}]}}'])
def test_a_large_json_file_is_not_held(tmp_path, layout):
    (path := tmp_path / "a.json").write_text(layout.format(",".join(['"a short text"'] * 1_000_000)))
    tracemalloc.start()
    try:
        samples, peak = read_samples(path, TOKENIZER), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(samples) == 512 and peak < path.stat().st_size / 8


LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=90)
VALUES = st.recursive(LEAVES, lambda x: st.lists(x, max_size=4) | st.dictionaries(st.text(max_size=3), x, max_size=4))


@settings(max_examples=40, deadline=None, database=None)
@given(st.lists(VALUES, max_size=6), st.integers(1, 9), st.sampled_from([None, 1]))
def test_json_decodes_the_same_wherever_it_is_cut(values, step, indent):
    file = io.StringIO(json.dumps(["first", *values], indent=indent))
    assert [x for _, x in json_stream.JsonStream(lambda _: file.read(step)).records()] == ["first", *values]
