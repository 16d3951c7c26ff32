"""Random scores under a grammar give JSON that fits the schema, or calls that the reader takes."""

import json
import re
from typing import Annotated

import msgspec
import pytest
import torch
from chat_tokenizers import CALLS, FULL, KINDS, PLAIN, THINK, TOOLS, WEATHER, chat_tokenizer, template, user
from tokenizer import tiny_tokenizer

from qcompile import QCompileError
from qcompile.serve.grammar import Grammars
from qcompile.serve.prompts import Prompter
from qcompile.serve.replies import Delta, ReplyReader


class Weather(msgspec.Struct, forbid_unknown_fields=True):
    city: Annotated[str, msgspec.Meta(max_length=20)]
    days: Annotated[int, msgspec.Meta(ge=0, le=9)] = 0


def formatted(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


class Model:
    """Its scores are random, and wider than the tokenizer. It likes the tokens of `wish`, in their order."""

    def __init__(self, tokenizer):
        self.tokenizer, self.prompter, self.width = tokenizer, Prompter(tokenizer), len(tokenizer) + 37
        self.stop_ids = self.prompter.stop_ids(tokenizer.convert_tokens_to_ids("</s>"))
        self.grammars = Grammars(tokenizer, self.width, self.stop_ids)

    def replies(self, count, tools=None, wish="", **fields):
        prompt, generator = self.prompter.chat([user("a")], tools), torch.Generator().manual_seed(0)
        grammar, wished = self.grammars.compile(prompt, **fields), self.tokenizer.encode(wish, add_special_tokens=False)
        for _ in range(count):
            process, reader = grammar.processor(), ReplyReader(self.tokenizer, prompt, (), self.stop_ids, grammar)
            ids, reply = [], Delta()
            while not reader.is_stopped:
                scores = torch.randn(1, self.width, generator=generator)
                scores[0, wished[len(ids) : len(ids) + 1]] = 99
                ids.append(int(process(torch.tensor([prompt.ids[-1:] + ids]), scores).argmax()))
                reply += reader.feed(ids[-1])
                assert len(ids) < 2000 and ids[-1] < len(self.tokenizer)
            yield reply + reader.finish(), ids


@pytest.fixture(scope="module")
def model():
    return Model(chat_tokenizer(FULL))


@pytest.mark.parametrize("kind", [*KINDS, "characters"])
def test_every_answer_fits_the_schema_and_ends(kind):
    model = Model(tiny_tokenizer() if kind == "characters" else chat_tokenizer(PLAIN, kind))
    schema = {"$ref": "#/$defs/W", "$defs": {"W": WEATHER}, "x-guidance": {"whitespace_flexible": True}}
    replies = list(model.replies(12, **formatted(schema)))
    for reply, _ in replies:
        msgspec.json.decode(reply.content, type=Weather)
        assert not re.search(r"\s\s|\n", re.sub(r'"(\\.|[^"])*"', '""', reply.content))
    assert {ids[-1] for _, ids in replies} == set(model.stop_ids)


def test_a_stop_token_that_spells_text_ends_no_string():
    model = Model(chat_tokenizer(PLAIN))
    model.stop_ids = [model.tokenizer.convert_tokens_to_ids("#")]
    model.grammars = Grammars(model.tokenizer, model.width, model.stop_ids)
    reply, _ = next(model.replies(1, wish='"a#b"', **formatted({"type": "string", "maxLength": 5})))
    assert json.loads(reply.content).startswith("a")


def test_an_object_keeps_the_models_own_choices(model):
    wish = '{"the": [1, {"é":null}]}'
    assert next(model.replies(1, wish=wish, response_format={"type": "json_object"}))[0] == Delta(wish)
    mask = model.grammars.compile(None, {"type": "json_object"}).processor()
    scores = mask(torch.tensor([[0]]), torch.full([1, model.width], 3.0))[0]
    allowed = {token for token in range(len(model.tokenizer)) if model.tokenizer.decode(token) in ("{", '{"')}
    assert set(scores.isfinite().nonzero().flatten().tolist()) == allowed and scores.max() == 3


@pytest.mark.parametrize("form", [*CALLS, None])
def test_a_call_is_forced(form):
    model = Model(chat_tokenizer(template(CALLS.get(form, "")), "metaspace" if form == "list" else "bytes"))
    replies = [reply for reply, _ in model.replies(6, TOOLS, tool_choice="required")]
    calls = [call for reply in replies for call in reply.tool_calls]
    assert all(reply.tool_calls and not reply.content for reply in replies)
    assert {x.name for x in calls} == {"weather", "time"} and {x.arguments for x in calls if x.name == "time"} == {"{}"}
    assert all(msgspec.json.decode(x.arguments, type=Weather) for x in calls if x.name == "weather")


def test_one_call_in_the_models_own_tokens(model):
    named = {"tool_choice": {"type": "function", "function": {"name": "time"}}}
    wish = '<tool_call>\n{"name": "time", "arguments": {}}\n</tool_call>'
    for fields in (named, {"tool_choice": "required", "parallel_tool_calls": False, "wish": f"{wish}\n{wish}"}):
        for reply, ids in model.replies(3, TOOLS, **fields):
            assert len(reply.tool_calls) == 1 and ids[:-1] == model.tokenizer.encode(wish, add_special_tokens=False)


@pytest.mark.parametrize(("more", "keys"), [({}, ["a"]), ({"additionalProperties": True}, ["a", "b"])])
def test_a_call_has_only_the_listed_parameters_unless_its_schema_allows_more(model, more, keys):
    tools = [{"function": {"name": "f", "parameters": {"properties": {"a": {"const": 1}}, "required": ["a"], **more}}}]
    wish = '<tool_call>\n{"name": "f", "arguments": {"a": 1, "b": 2}}\n</tool_call><|end|>'
    reply, _ = next(model.replies(1, tools, wish, tool_choice="required"))
    assert list(json.loads(reply.tool_calls[0].arguments)) == keys


def test_with_tools_and_a_format_a_reply_is_either(model):
    for wish, is_call in (("<tool_call>", True), ("{", False)):
        reply, _ = next(model.replies(1, TOOLS, wish, **formatted(WEATHER)))
        assert (bool(reply.tool_calls), bool(reply.content)) == (is_call, not is_call)


@pytest.mark.parametrize("tags", [("<think>", "</think>"), ("<plan>", "</plan>")])
def test_reasoning_that_the_prompt_opens_is_free(tags):
    reasoning = THINK.replace("</think>", tags[1]).replace("<think>", tags[0])
    model = Model(chat_tokenizer(template(reasoning=reasoning, reply=tags[0])))
    reply, _ = next(model.replies(1, wish=f"the {{ sun\n{tags[1]}\n\nthe", **formatted(WEATHER)))
    assert reply.reasoning == "the { sun" and "city" in json.loads(reply.content)


def test_free_text_has_no_grammar(model):
    assert model.grammars.compile(model.prompter.chat([user("a")], TOOLS), {"type": "text"}, "auto") is None


BAD_TOOL = {"function": {"name": "bad", "parameters": {"properties": {"a": {"type": "text"}}}}}


@pytest.mark.parametrize(
    ("tools", "fields", "cause"),
    [
        (None, formatted({"type": "text"}), "response_format is not valid.*Invalid type: text$"),
        (None, formatted({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}), "uniqueItems"),
        (None, formatted({"type": "string", "pattern": "("}), "unclosed group"),
        (None, formatted({"$ref": "#"}), "nothing fits it"),
        (None, formatted({"const": float("nan")}), "not JSON"),
        (None, formatted({"const": "\ud800"}), "not valid"),
        (None, formatted(None), "needs a JSON schema"),
        (None, {"response_format": {"type": "xml"}}, "'json_object' or 'json_schema'"),
        (None, {"tool_choice": "required"}, "no tools"),
        (TOOLS, {"tool_choice": "any"}, "tool_choice must be"),
        (TOOLS, {"tool_choice": {"type": "function", "function": {"name": "tim"}}}, "nearest names are 'time'"),
        ([*TOOLS, BAD_TOOL], {"tool_choice": "required"}, "the tool 'bad' is not valid"),
    ],
)
def test_a_bad_request_is_refused_in_silence(model, capfd, tools, fields, cause):
    with pytest.raises(QCompileError, match=cause):
        model.grammars.compile(model.prompter.chat([user("a")], tools), **fields)
    assert capfd.readouterr() == ("", "")


def test_a_reference_to_another_document_is_not_followed(model, tmp_path):
    (file := tmp_path / "schema.json").write_text(json.dumps(WEATHER))
    with pytest.raises(QCompileError, match="does not fetch"):
        model.grammars.compile(None, **formatted({"$ref": file.as_uri()}))


def test_a_token_outside_the_grammar_is_an_error(model):
    process, scores = model.grammars.compile(None, **formatted(WEATHER)).processor(), torch.zeros(1, model.width)
    process(torch.tensor([[0]]), scores)
    with pytest.raises(QCompileError, match="cannot be held"):
        process(torch.tensor([[0, model.tokenizer.convert_tokens_to_ids("x")]]), scores)
