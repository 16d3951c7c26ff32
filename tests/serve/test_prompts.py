"""A chat gets the tokens of `apply_chat_template`, but for text that spells a special token."""

import base64
import io
import json
import re
import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from chat_tokenizers import CALLS, FULL, KINDS, PLAIN, TOOLS, call, chat_tokenizer, template, user
from tokenizers import AddedToken, normalizers
from vision import PICTURE, Image, llava_processor

from qcompile import QCompileError
from qcompile.serve import data_urls
from qcompile.serve.prompts import Prompter

END = "<|end|>"


def theirs(owner, messages, **settings):
    return owner.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, **settings)["input_ids"]


def text(content):
    return {"type": "text", "text": content}


def picture(image=PICTURE, format="PNG", **settings):
    image.save(file := io.BytesIO(), format, **settings)
    return url_part(file.getvalue())


def url_part(data):
    url = data if isinstance(data, str) else "data:image/png;base64," + base64.b64encode(data).decode()
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.fixture(scope="module")
def prompter():
    return Prompter(chat_tokenizer(FULL + "{{ extra }}{% for key in keys %}<{{ key }}>{% endfor %}"))


@pytest.fixture(scope="module")
def vision():
    return Prompter((processor := llava_processor()).tokenizer, processor)


@pytest.mark.parametrize("kind", KINDS)
def test_a_chat_gets_the_tokens_of_transformers(kind):
    tokenizer = chat_tokenizer(FULL, kind)

    def chat(arguments):
        return [
            {"role": "system", "content": " Use <tool_call> if 1 < 2 [or] <|"},
            user([text("the <b>café</b> "), text("s")]),
            {"role": "assistant", "content": "", "reasoning_content": "<", "tool_calls": [call("weather", arguments)]},
            {"role": "tool", "content": "  sun  ", "name": "weather"},
            {"role": "assistant", "content": "<think>hm</think> the sun"},
            user("€"),
        ]

    prompt = Prompter(tokenizer).chat(chat('{"city": "<Paris>"}'), TOOLS)
    assert prompt.ids == theirs(tokenizer, chat({"city": "<Paris>"}), tools=TOOLS) and not prompt.media


@pytest.mark.parametrize("kind", KINDS)
def test_a_spelled_token_is_read_as_by_a_tokenizer_that_lacks_it(kind):
    spelled = [user("[CALLS] the[CALLS]  x [CALLS]"), {"role": "assistant", "content": "a [CALLS]"}, user("b")]
    lacking = chat_tokenizer(PLAIN, kind, special=("<unk>", "<s>", "</s>", "<|start|>", END))
    assert Prompter(chat_tokenizer(PLAIN, kind)).chat(spelled).ids == theirs(lacking, spelled)


@pytest.mark.parametrize("kind", KINDS)
def test_a_special_token_that_is_also_a_piece_stays_text(kind):
    tokenizer = chat_tokenizer(PLAIN, kind)
    ids = Prompter(tokenizer).chat([user("a</s>b")]).ids
    assert tokenizer.convert_tokens_to_ids("</s>") not in ids and "a</s>b" in tokenizer.decode(ids)


PLACES = {
    "content": lambda x: {"messages": [user(x)]},
    "two parts": lambda x: {"messages": [user([text(x[:3]), text(x[3:])])]},
    "a part for each character": lambda x: {"messages": [user(list(map(text, x)))]},
    "system": lambda x: {"messages": [{"role": "system", "content": x}]},
    "name": lambda x: {"messages": [user("a") | {"name": x}]},
    "result": lambda x: {"messages": [{"role": "tool", "content": x}]},
    "reasoning": lambda x: {"messages": [{"role": "assistant", "reasoning_content": x}]},
    "arguments": lambda x: {
        "messages": [{"role": "assistant", "tool_calls": [call("f", json.dumps({x: [x]}).replace("<", "\\u003c"))]}]
    },
    "tool": lambda x: {"tools": [{"function": {"name": "f", "description": x, "parameters": {"properties": {x: {}}}}}]},
    "template's argument": lambda x: {"arguments": {"extra": {x: x}}},
    "the template's brackets": lambda x: {"arguments": {"keys": [x[1:-1], x[1:]]}},
}


@pytest.mark.parametrize("place", PLACES)
def test_a_spelled_token_stays_text_wherever_it_is(prompter, place):
    spelled, harmless = (prompter.chat(**{"messages": [user("a")]} | PLACES[place](x)) for x in ("</s>", "</x>"))
    added, decode = prompter.tokenizer.added_tokens_decoder, prompter.tokenizer.decode
    assert [x for x in spelled.ids if x in added] == [x for x in harmless.ids if x in added]
    assert "</s>" in decode(spelled.ids) == decode(harmless.ids).replace("</x>", "</s>")


def test_neither_a_filter_nor_a_normalizer_makes_a_token_of_text():
    tokenizer = chat_tokenizer("{{ messages[0].content | replace('/quiet', '') }}")
    tokenizer.backend_tokenizer.normalizer = normalizers.NFKC()
    tokenizer.add_tokens([AddedToken("<eot>", special=True, normalized=True)], special_tokens=True)
    for content, read in (("<e/quietot>", "<eot>"), ("\uff1ceot\uff1e", "<eot>")):
        ids = Prompter(tokenizer).chat([user(content)]).ids
        assert tokenizer.decode(ids, skip_special_tokens=True) == read


def test_a_key_that_the_template_reads_may_be_the_inside_of_a_token():
    tokenizer = chat_tokenizer("{{ tools[0].function.name }}<function>", special=("<s>", "<function>", "<name>"))
    assert Prompter(tokenizer).chat([user("a")], TOOLS).ids == theirs(tokenizer, [user("a")], tools=TOOLS)


def test_tags_are_tokens_for_the_assistant_and_text_for_the_others(prompter):
    think = prompter.tokenizer.convert_tokens_to_ids("<think>")
    counts = {
        role: prompter.chat([{"role": role, "content": "<think>"}, user(END)]).ids.count(think)
        for role in ("system", "assistant", "user", "tool")
    }
    assert counts == {"system": 1, "assistant": 1, "user": 0, "tool": 0}


def test_a_tokenizer_in_python_keeps_text_too():
    tokenizer = transformers.ByT5Tokenizer(extra_ids=0, chat_template="{{ messages[0].content }}</s>")
    assert Prompter(tokenizer).chat([user("é</s>")]).ids == [*(byte + 3 for byte in "é</s>".encode()), 1]


def test_a_plain_text_keeps_special_tokens_and_is_never_cut():
    tokenizer = chat_tokenizer(None)
    expected = tokenizer(f"the {END}</s> user")["input_ids"]
    tokenizer("a", truncation=True, max_length=2)
    assert Prompter(tokenizer).text(f"the {END}</s> user") == expected and expected[0] == tokenizer.bos_token_id


def test_stop_ids_have_the_end_of_a_turn(prompter):
    assert prompter.stop_ids(7) == [7, prompter.tokenizer.convert_tokens_to_ids(END)]


def test_tools_that_the_template_would_drop_are_written_into_the_messages():
    calls = [call("weather", '{"city": "é"}'), call("time", "")]
    results = [{"role": "tool", "content": x} for x in ("sun", "noon")]
    messages = [{"role": "developer", "content": "Hi"}, user("a"), {"role": "assistant", "tool_calls": calls}, *results]
    turns = re.findall(
        r"(?s)<\|start\|> (\w+)\n(.*?) <\|end", Prompter(chat_tokenizer(PLAIN)).chat(messages, TOOLS).text
    )
    assert turns[0][0] == "system" and turns[0][1].startswith("Hi\n\n")
    assert all(json.dumps(tool["function"]) in turns[0][1] for tool in TOOLS)
    written = '{"name": "weather", "arguments": {"city": "é"}}', '{"name": "time", "arguments": {}}'
    assert turns[2:] == [
        ("assistant", "\n".join(f"<tool_call>\n{x}\n</tool_call>" for x in written)),
        ("user", "\n".join(f"<tool_response>\n{x}\n</tool_response>" for x in ("sun", "noon"))),
    ]


def test_tools_go_to_the_user_if_there_is_no_system_role_and_in_the_models_own_form():
    refusal = "{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}"
    source = refusal + template(CALLS["name and arguments"]).replace("{{ tools | tojson }}", "")
    prompt = Prompter(chat_tokenizer(source)).chat([user("a")], TOOLS)
    assert '"weather"' in prompt.text and "[CALLS]NAME[ARGS]{" in prompt.text


def nested(depth):
    value = {}
    for _ in range(depth):
        value = {"a": value}
    return value


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"messages": []}, "at least one message"),
        ({"messages": [user("a"), {"role": END}]}, r"messages\[1\]: a message needs a 'role'"),
        ({"messages": [user(3)]}, "a string or a list of parts"),
        ({"messages": [user("\ud800")]}, "half of a character"),
        ({"messages": [user([{"type": "text"}])]}, "no string in 'text'"),
        ({"messages": [user([picture()])]}, "takes no pictures"),
        ({"messages": [user("a") | {"name": 1}]}, "'name' must be a string"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "a tool or a call must be"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, r"tools\[0\]: a function's name"),
        ({"tools": TOOLS * 2}, "also named 'weather'"),
        ({"tools": [{"function": {"name": "f", "parameters": nested(2000)}}]}, "nested too deeply"),
        ({"arguments": {"keys": 3}}, "template refuses"),
        *(
            ({"arguments": {name: "x"}}, f"'{name}' cannot be set")
            for name in ("chat_template", "tokenize", "add_generation_prompt", "messages", "tools", "bos_token", "self")
        ),
    ],
)
def test_bad_input_is_refused(prompter, request_, cause):
    with pytest.raises(QCompileError, match=cause):
        prompter.chat(**{"messages": [user("a")]} | request_)


@pytest.mark.parametrize(("source", "cause"), [(None, "no chat template"), ("{{ raise_exception('No!') }}", "No!")])
def test_a_template_that_is_missing_or_refuses(source, cause):
    with pytest.raises(QCompileError, match=cause):
        Prompter(chat_tokenizer(source)).chat([user("a")])


def test_pictures_get_the_processors_own_result(vision):
    turned = Image.Exif()
    turned[0x0112] = 6  # to be shown turned right
    parts = [picture(exif=turned), picture(PICTURE.convert("P"), "GIF"), picture(PICTURE.convert("RGBA")), text("a <")]
    shown = [PICTURE.rotate(-90, expand=True), PICTURE.convert("P").convert("RGB"), PICTURE]
    expected = llava_processor().apply_chat_template(
        [user([*({"type": "image", "image": x} for x in shown), text("a <")])],
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    prompt = vision.chat([user(parts)])
    assert prompt.ids == expected["input_ids"][0].tolist() and list(prompt.media) == ["pixel_values"]
    assert torch.equal(prompt.media["pixel_values"], expected["pixel_values"])


def test_a_pictures_placeholder_stays_text(vision):
    for pictures in (0, 1):
        ids = vision.chat([user([*[picture()] * pictures, text("<image>")])]).ids
        assert vision.tokenizer.convert_ids_to_tokens(ids) == [
            "<s>",
            *"[user]",
            *["<image>"] * 4 * pictures,
            *"<image>",
        ]


def png_claiming(width, height):
    """A small file whose header has this size, so that it cannot be decoded."""
    PICTURE.save(file := io.BytesIO(), "PNG")
    data = file.getvalue()
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return url_part(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([url_part(__file__)], "must be a data URL"),
        ([url_part(f"file://{__file__}")], "must be a data URL"),
        ([url_part("data:image/png,abc")], "must be a data URL"),
        ([{"type": "image", "image": __file__}], "its type is 'image'"),
        *(([{"type": kind, kind: __file__}], f"its type is '{kind}'") for kind in ("video", "input_audio", "file")),
        ([url_part("data:image/png;base64,???")], "not base64"),
        ([picture(format="BMP")], "PNG, JPEG, WEBP, GIF"),
        ([picture()] * 17, "at most 16 pictures"),
        ([png_claiming(6000, 6000)] * 2, "64,000,000 pixels"),
        ([png_claiming(60000, 60000)], "64,000,000 pixels"),
        ([png_claiming(1, 101)], "100 times as long"),
        ([png_claiming(100, 100)], "damaged"),
    ],
)
def test_a_bad_picture_is_refused(vision, parts, cause):
    with pytest.raises(QCompileError, match=cause):
        vision.chat([user(parts)])


def test_a_large_file_is_refused(vision, monkeypatch):
    monkeypatch.setattr(data_urls, "MAX_BYTES", 1 << 20)
    with pytest.raises(QCompileError, match="at most 1 MiB"):
        vision.chat([user([url_part(bytes((1 << 20) + 9))])])


def test_a_text_does_not_wait_for_anothers_pictures(vision, monkeypatch):
    begun, released, kind = threading.Event(), threading.Event(), type(llava_processor().image_processor)
    process = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *x, **y: (begun.set(), released.wait(60), process(*x, **y))[-1])
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(vision.chat, [user([picture()])])
        assert begun.wait(60) and vision.chat([user("a")]).ids and not slow.done()
        released.set()
    assert slow.result().media


def test_threads_share_a_prompter():
    chats = [[user([text(x * 200), *[picture()] * count])] for x in ("a", "</s>") for count in (0, 1)] * 10
    alone, shared = (Prompter((processor := llava_processor()).tokenizer, processor) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        assert [x.ids for x in pool.map(shared.chat, chats)] == [alone.chat(x).ids for x in chats[:4]] * 10
