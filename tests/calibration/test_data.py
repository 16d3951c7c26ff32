"""Every form of calibration data gives the graph the same rows."""

import itertools
from functools import cache

import numpy as np
import pytest
import torch
from models import VOCABULARY, language_model, tokens
from tokenizer import ids_of, tiny_tokenizer
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import qcompile
from qcompile import QCompileError
from qcompile.calibration import data
from qcompile.calibration.data import make_batches, read_samples
from qcompile.frontend.capture import capture_module
from qcompile.ir.language import LanguageModel
from qcompile.ir.signature import Axis, Input, Signature, flatten
from qcompile.report import Report

TOKENIZER = tiny_tokenizer()
TEXTS = ["four", "thirty-nine characters make up this one", "word " * 119 + "last"]
ROWS = [[1, *ids_of(text)] for text in TEXTS]
assert list(map(len, ROWS)) == [5, 40, 600]


def language_signature(context=1024):
    names = ("input_ids", "attention_mask", "position_ids")
    inputs = tuple(Input(name, (Axis("batch"), Axis("length")), torch.int64) for name in names)
    arguments, result = flatten(dict.fromkeys(names, torch.ones(1)))[0], flatten(torch.ones(1))[0]
    return Signature(names, arguments, inputs, result, LanguageModel(VOCABULARY, context))


def batches_of(calibration, signature=None, tokenizer=TOKENIZER):
    report = Report()
    return make_batches(read_samples(calibration, tokenizer), signature or language_signature(), report), report


def rows_of(batches):
    return [row for batch in batches for row in batch.inputs[0].tolist()]


def encoded(side):
    return TOKENIZER(TEXTS, padding=True, padding_side=side, return_tensors="pt")


class Table(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Stream(IterableDataset):
    def __iter__(self):
        return ({"text": text} for text in TEXTS)


def reused_buffer():
    buffer = torch.zeros(600, dtype=torch.int64)
    for row in ROWS:
        yield buffer[: len(row)].copy_(torch.tensor(row))


FORMS = {
    "texts": lambda: TEXTS,
    "texts among blanks": lambda: ("", TEXTS[0], " \n", None, *TEXTS[1:]),
    "records": lambda: [{"text": text, "label": 1} for text in TEXTS],
    "a column": lambda: {"text": TEXTS},
    "an array of texts": lambda: np.array(TEXTS),
    "an array of objects": lambda: np.array(TEXTS, dtype=object),
    "lists of ids": lambda: ROWS,
    "lists of numpy ids": lambda: [list(np.array(row)) for row in ROWS],
    "vectors": lambda: [torch.tensor(row) for row in ROWS],
    "matrices": lambda: [torch.tensor([row], dtype=torch.int32) for row in ROWS],
    "arrays": lambda: [np.array(row, dtype=np.uint16) for row in ROWS],
    "tuples": lambda: [(torch.tensor([row]),) for row in ROWS],
    "ids with masks": lambda: [tuple(encoded("left").values())],
    "one-shot generator": lambda: (text for text in TEXTS),
    "reused buffer": reused_buffer,
    "ragged encoding": lambda: TOKENIZER(TEXTS),
    "encodings": lambda: [TOKENIZER(text, return_tensors="pt") for text in TEXTS],
    "left padding": lambda: encoded("left"),
    "right padding": lambda: [encoded("right")],
    "padding in numpy": lambda: TOKENIZER(TEXTS, padding=True, return_tensors="np"),
    "with labels": lambda: [{**encoded("right"), "labels": encoded("right")["input_ids"]}],
    "data set of texts": lambda: Table([{"text": text} for text in TEXTS]),
    "data set of encodings": lambda: Table(
        [dict(TOKENIZER(text, padding="max_length", max_length=640)) for text in TEXTS]
    ),
    "tensor data set": lambda: TensorDataset(*encoded("left").values()),
    "streamed data set": Stream,
    "loader of texts": lambda: DataLoader(TEXTS, batch_size=2),
    "loader of records": lambda: DataLoader(Stream(), batch_size=2),
    "loader of tensors": lambda: DataLoader(TensorDataset(*encoded("right").values()), batch_size=2),
    "loader that pads": lambda: DataLoader([{"input_ids": r} for r in ROWS], batch_size=2, collate_fn=TOKENIZER.pad),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_every_token_and_no_padding(form):
    batches, report = batches_of(FORMS[form]())
    assert rows_of(batches) == ROWS and report.calibration_tokens == 645 and not report.skipped
    for batch in batches:
        ids, mask, positions = batch.inputs
        assert batch.mask is None and mask.all() and positions.tolist() == [list(range(ids.shape[1]))]


def test_a_chat_goes_through_the_template_with_one_start_token():
    chat = [{"role": "system", "content": "a"}, {"role": "user", "content": "b"}]
    expected = [1, *ids_of("[system]a\n[user]b\n")]
    for calibration in (chat, [chat], [{"messages": chat}], Table([{"messages": chat}])):
        assert rows_of(batches_of(calibration)[0]) == [expected]
    with pytest.raises(QCompileError, match=r"calibration\[0\]: a chat needs a tokenizer with a chat template"):
        batches_of([chat], tokenizer=tiny_tokenizer(chat=False))


def test_a_row_past_the_context_is_cut_and_all_of_it_used():
    batches, report = batches_of(TEXTS[2:], language_signature(context=128))
    assert list(itertools.chain(*rows_of(batches))) == ROWS[2] and report.calibration_tokens == 600
    assert [tuple(batch.inputs[0].shape) for batch in batches] == [(4, 128), (1, 88)]


def test_a_list_is_used_whole_and_an_endless_source_is_stopped_and_reported(monkeypatch):
    monkeypatch.setattr(data, "MAX_RECORDS", 4)
    assert len(rows_of(batches_of(["a"] * 9)[0])) == 9
    batches, report = batches_of(itertools.repeat("a"))
    assert len(rows_of(batches)) == 4 and "stopped at calibration[4]" in report.skipped[0].why
    batches, report = batches_of(Table([[number] for number in range(3, 43)]))
    assert rows_of(batches) == [[3], [13], [23], [33]] and "4 evenly spaced rows" in report.skipped[0].why
    with pytest.raises(QCompileError, match="empty"):
        batches_of(itertools.repeat(""))


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ([], "empty"),
        (iter(()), "empty"),
        ([""], "empty"),
        (Table([]), "empty"),
        (torch.zeros(0, 5, dtype=torch.int64), "empty"),
        ([{"input_ids": tokens(), "attention_mask": 0 * tokens()}], "empty"),
        ([(tokens(), 0 * tokens())], "all padding"),
        (7, "cannot be of type int"),
        (b"text", "cannot be of type bytes"),
        (["a", object()], r"calibration\[1\]: a value of type object"),
        ([tokens(), torch.tensor([VOCABULARY])], r"calibration\[1\]: The token id 101 is outside"),
        ([[4, -1]], "The token id -1 is outside"),
        ([torch.randn(2, 5)], "takes text or integer 'input_ids'"),
        ([{"input_ids": tokens(), "attention_mask": torch.ones(2, 3)}], "a 0 or a 1 for each"),
        ([(tokens(), tokens())], "a 0 or a 1 for each"),
        ([{"question": "a", "answer": "b"}], "may be in any of"),
        ({"train": Table(["a"])}, "pick one split"),
        (DataLoader([{"input_ids": [4, 5, 6]}] * 2, batch_size=2), r"with_format\('torch'\)"),
    ],
)
def test_data_that_cannot_serve_is_an_error(calibration, message):
    with pytest.raises(QCompileError, match=message):
        batches_of(calibration)


def test_text_needs_a_tokenizer():
    with pytest.raises(QCompileError, match="Pass tokenizer="):
        batches_of(["a"], tokenizer=None)


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x, shift):
        return self.layer(x) + shift


X, SHIFT = torch.randn(2, 6, 8, generator=torch.Generator().manual_seed(0))


@cache
def module_signature():
    return capture_module(TwoInputs(), (X, SHIFT), {}).program.signature


@pytest.mark.parametrize(
    "calibration",
    [
        [(X[:2], SHIFT[:2]), (X[2:], SHIFT[2:])],
        [(X.double().numpy(), SHIFT.numpy())],
        [{"shift": SHIFT, "x": X, "labels": torch.zeros(6)}],
        {"x": X.tolist(), "shift": SHIFT.tolist()},
        list(zip(X, SHIFT, strict=True)),
        TensorDataset(X, SHIFT),
        DataLoader(TensorDataset(X, SHIFT), batch_size=4),
        DataLoader(TensorDataset(X, SHIFT, torch.arange(6)), batch_size=4),
    ],
)
def test_a_plain_modules_samples_are_its_calls(calibration):
    batches, report = batches_of(calibration, module_signature())
    x, shift = (torch.cat(column) for column in zip(*(batch.inputs for batch in batches), strict=True))
    assert torch.equal(x, X) and torch.equal(shift, SHIFT) and report.calibration_tokens == 6


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ((X,), "'shift' is missing"),
        ((X[:, :7], SHIFT), r"'x' has shape \[6, 7\]"),
        ((X / 0, SHIFT), "a NaN or an infinity"),
    ],
)
def test_a_call_that_does_not_fit_is_named(sample, message):
    with pytest.raises(QCompileError, match=rf"calibration\[1\]: .*{message}"):
        batches_of([(X, SHIFT), sample], module_signature())


def test_padding_on_either_side_quantizes_to_the_same_bits_as_none():
    model = language_model(num_hidden_layers=1)
    settings = {"tokenizer": TOKENIZER, "method": "gptq", "rotate": (), "act_order": "none", "kernels": "reference"}
    plain, *others = (
        qcompile.compile(model, calibration=calibration, **settings)
        for calibration in (iter(TEXTS), encoded("left"), encoded("right"), TEXTS[:2])
    )
    assert plain.report.calibration_tokens == 645
    assert [torch.equal(other(tokens()).logits, plain(tokens()).logits) for other in others] == [True, True, False]


def test_a_loader_of_inputs_and_labels_needs_no_example():
    loader = DataLoader(TensorDataset(X, torch.arange(6)), batch_size=4)
    report = qcompile.compile(nn.Linear(8, 8), calibration=loader, method="gptq", kernels="reference").report
    assert report.calibration_tokens == 6 and "the model takes no more" in [skip.why for skip in report.skipped]
