"""Streamed text adds up to the decoded text, and a reply is read back as the template writes it."""

import json
import random

import pytest
import transformers
from chat_tokenizers import CALLS, FULL, KINDS, PLAIN, THINK, TOOLS, call, chat_tokenizer, template, user

from qcompile.serve.calls import ToolCall
from qcompile.serve.pieces import TextReader, token_bytes
from qcompile.serve.prompts import Prompter
from qcompile.serve.replies import Delta, ReplyReader

CALL = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
TIME = (ToolCall("time", "{}"),)
RESPONSE_TEMPLATE = {
    "start_anchor": "assistant\n",
    "fields": {
        "thinking": {"open": "<think>", "close": "</think>"},
        "tool_calls": {
            "open": "<tool_call>",
            "close_pattern": r"</tool_call>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
        "content": {"close": "<|end|>"},
    },
}


def ids_of(tokenizer, text):
    return tokenizer.encode(text, add_special_tokens=False)


def pieces(reader, ids):
    return [*map(reader.feed, ids), reader.finish()]


def read(tokenizer, text, tools=TOOLS, end="<|end|>", stops=()):
    """The reply, whose pieces are also returned."""
    prompter = Prompter(tokenizer)
    reader = ReplyReader(tokenizer, prompter.chat([user("a")], tools), stops, prompter.stop_ids(None))
    deltas = pieces(reader, ids_of(tokenizer, text) + ids_of(tokenizer, end))
    return sum(deltas, Delta()), deltas


@pytest.mark.parametrize("kind", KINDS)
def test_each_span_is_where_its_token_is_in_the_text(kind):
    tokenizer, generator = chat_tokenizer(None, kind), random.Random(0)
    for _ in range(50):  # most of these texts have broken characters
        ids, reader = ids_of(tokenizer, "the") + generator.choices(range(len(tokenizer)), k=20), TextReader(tokenizer)
        texts, spans = zip(*[(reader.feed(token), reader.span) for token in ids], strict=True)
        text = "".join(texts) + reader.finish()
        assert b"".join(span.piece for span in spans).decode(errors="replace") == text
        assert all(text.startswith(piece.decode(), start) for piece, start in spans if piece.isascii())


@pytest.mark.parametrize("kind", KINDS)
def test_the_pieces_add_up_to_the_decoded_text(kind):
    tokenizer, generator = chat_tokenizer(None, kind), random.Random(0)
    words = ["the", " ", " the", "  ", "\n", "he", "<think>", "</s>", *"é€😀" * (kind != "unigram")]
    for _ in range(50):
        ids = ids_of(tokenizer, "".join(generator.choices(words, k=9)))
        whole = tokenizer.decode(ids, skip_special_tokens=True)
        assert "".join(pieces(TextReader(tokenizer, [tokenizer.bos_token_id]), ids)) == whole
        prompt = ids_of(tokenizer, "the")
        rest = tokenizer.decode(prompt + ids).removeprefix("the")
        assert "".join(pieces(TextReader(tokenizer, prompt, shown=True), ids)) == rest
        assert b"".join(token_bytes(tokenizer, token) for token in ids) == rest.encode()


def test_any_bytes_and_ids_past_the_tokenizers_are_read():
    tokenizer = chat_tokenizer(None)
    ids = random.Random(0).choices(range(len(tokenizer) + 9), k=3000)
    assert "".join(pieces(TextReader(tokenizer), ids)) == tokenizer.decode(ids, skip_special_tokens=True)


def test_a_tokenizer_in_python_is_read():
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0)
    assert pieces(TextReader(tokenizer), tokenizer.encode(" €")) == [" ", "", "", "€", "", ""]


@pytest.mark.parametrize(
    ("text", "stops", "expected", "is_stopped"),
    [
        ("xyxyz!", ["xyz"], ["", "", "xy", "", "", "", ""], True),
        ("qxy", ["xyz"], ["q", "", "", "xy"], False),
        ("qxy</s>z", ["xyz"], ["q", "", "", "xy", "", ""], True),
        ("qxyz", ["z", "xyz", ""], ["q", "", "", "", ""], True),
        ("q€z", ["€"], ["q", "", "", "", "", ""], True),
    ],
)
def test_a_stop_is_held_back_and_left_out(text, stops, expected, is_stopped):
    tokenizer = chat_tokenizer(None)
    reader = TextReader(tokenizer, (), stops, ids_of(tokenizer, "</s>"))
    assert pieces(reader, ids_of(tokenizer, text)) == expected and reader.is_stopped == is_stopped


@pytest.mark.parametrize("form", CALLS)
@pytest.mark.parametrize("reasoning", [THINK, "[THINK]{{ m.reasoning_content }}[/THINK]"], ids=["tokens", "text"])
def test_a_reply_is_read_as_the_template_writes_it(form, reasoning):
    tokenizer = chat_tokenizer(template(CALLS[form], reasoning))
    first, second = {"city": '  1 "é" }\n<', "days": 3}, {"city": "12"}
    for calls in ([("weather", first)], [("time", {})], [("weather", first), ("weather", second)])[
        : 3 - (form == "bare")
    ]:
        content = "" if form == "bare" else "Let me see."
        message = {"role": "assistant", "content": content, "reasoning_content": "1 < 2\n\nso"}
        written = tokenizer.apply_chat_template([message | {"tool_calls": [call(*x) for x in calls]}], tokenize=False)
        reply, _ = read(tokenizer, written.partition("assistant\n")[2].partition(" <|end|>")[0])
        assert (reply.content, reply.reasoning) == (content, "1 < 2\n\nso")
        assert [(x.name, json.loads(x.arguments)) for x in reply.tool_calls] == calls


@pytest.mark.parametrize("form", CALLS)
def test_a_call_that_is_cut_off_stays_content(form):
    tokenizer = chat_tokenizer(template(CALLS[form]))
    message = {"role": "assistant", "content": "", "tool_calls": [call("weather", {"city": "Rome", "days": 12})]}
    text = tokenizer.apply_chat_template([message], tokenize=False).partition("assistant\n")[2]
    prompt = Prompter(tokenizer).chat([user("a")], TOOLS)
    for end in range(text.index("12") + 2):
        assert sum(pieces(ReplyReader(tokenizer, prompt), ids_of(tokenizer, text[:end])), Delta()) == Delta(text[:end])


@pytest.fixture(scope="module", params=["learned", "common", "response_template"])
def tokenizer(request):
    settings = {"response_template": RESPONSE_TEMPLATE} if request.param == "response_template" else {}
    return chat_tokenizer(PLAIN if request.param == "common" else FULL, **settings)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a < b", Delta("a < b")),
        ("<think>\nhm\n</think>\n\nthe sun", Delta("the sun", "hm")),
        (f"<think>{CALL}</think>Now\n{CALL}\n{CALL}", Delta("Now", CALL, TIME * 2)),
        ("<think>cut off", Delta(reasoning="cut off")),
        ('<tool_call>{"arguments": {}, "name": "time"}', Delta(tool_calls=TIME)),
        ("<think>hm</think><tool_call>{oh}</tool_call> no", Delta("<tool_call>{oh}</tool_call> no", "hm")),
        (CALL + "<tool_call>{", Delta("<tool_call>{", tool_calls=TIME)),
        ("a " + CALL.replace("time", "other"), Delta("a " + CALL.replace("time", "other"))),
        (CALL.replace("{}", "[1]"), Delta(CALL.replace("{}", "[1]"))),
    ],
)
def test_reasoning_content_and_calls(tokenizer, text, expected):
    assert read(tokenizer, text)[0] == expected


def test_a_call_without_tools_is_content(tokenizer):
    assert read(tokenizer, CALL, tools=None)[0] == Delta(CALL)


def test_pieces_come_as_soon_as_they_are_sure(tokenizer):
    deltas = read(tokenizer, "<think>xy</think>zq!", stops=["!"])[1]
    assert [(x.reasoning, x.content) for x in deltas[:6] if x] == [("x", ""), ("y", ""), ("", "z"), ("", "q")]
    assert not any(deltas[6:])


@pytest.mark.parametrize("settings", [{}, {"response_template": RESPONSE_TEMPLATE}])
def test_the_prompt_may_open_the_reasoning(settings):
    tokenizer = chat_tokenizer(template(reasoning=THINK, reply="<think>{{ '\n' }}"), **settings)
    assert read(tokenizer, "hm\n</think>\n\nthe sun")[0] == Delta("the sun", "hm")


@pytest.mark.parametrize("kind", KINDS)
def test_plain_content_is_exactly_the_decoded_text(kind):
    tokenizer = chat_tokenizer(FULL, kind)
    for text in (" the  <thin <tool_ \n", "the <think> x", "<s>"):
        assert read(tokenizer, text)[0] == Delta(tokenizer.decode(ids_of(tokenizer, text), skip_special_tokens=True))
