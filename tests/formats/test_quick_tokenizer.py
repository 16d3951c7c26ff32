"""The tokenizer that needs no transformers, against `AutoTokenizer` on the same files."""

import json
import random
from dataclasses import replace

import pytest
import transformers
from chat_tokenizers import CALLS, KINDS, SPECIAL, TAGS, THINK, TOOLS, call, chat_tokenizer, template, user

from qcompile.errors import QCompileError
from qcompile.formats.assets import TOKENIZER_CONFIG, Assets, json_bytes
from qcompile.formats.quick_tokenizer import QuickTokenizer, quick_tokenizer, tokenizer_state
from qcompile.serve.pieces import token_bytes
from qcompile.serve.prompts import Prompter

TEMPLATE = template(next(iter(CALLS.values())), THINK)
CHAT = [
    {"role": "system", "content": "Be <brief> & kind"},
    user("the weather in <|end|> Paris, café?"),
    {"role": "assistant", "content": "", "reasoning": "hm", "tool_calls": [call("weather", {"city": "Paris é"})]},
    {"role": "tool", "content": "12"},
]


def assets_of(kind="bytes", template=TEMPLATE, **settings):
    assets = Assets.of(None, chat_tokenizer(template, kind))
    return assets.updated({TOKENIZER_CONFIG: json_bytes(assets.json(TOKENIZER_CONFIG) | settings)})


def with_state(assets):
    return replace(assets, tokenizer_state=tokenizer_state(assets))


def assert_alike(quick, whole):
    ours, theirs, rng = Prompter(quick), Prompter(whole), random.Random(0)
    words = [*SPECIAL, *TAGS, "the", " user", "  ", "\n", "café", "2027", "世", "e\u0301", "Hello."]
    for text in ("".join(rng.choices(words, k=rng.randint(1, 9))) for _ in range(40)):
        assert ours.text(text) == whole(text)["input_ids"], text
    assert all(token_bytes(quick, token) == token_bytes(whole, token) for token in range(len(whole) + 2))
    for tools in (None, TOOLS):
        assert vars(ours.chat(CHAT, tools)) == vars(theirs.chat(CHAT, tools))
    assert ours.stop_ids(None) == theirs.stop_ids(None)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in KINDS),
        ("bytes", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),  # these classes rebuild the steps
        ("bytes", {"tokenizer_class": "Qwen2Tokenizer", "split_special_tokens": True}),
        ("prepend", {"tokenizer_class": "LlamaTokenizer", "extra_special_tokens": ["<new>"]}),
    ],
)
def test_it_does_what_transformers_does(kind, settings, monkeypatch):
    assets = with_state(assets_of(kind, **settings))
    whole, state = assets.tokenizer(), json.loads(assets.tokenizer_state)
    assert state["changes"] or not settings
    monkeypatch.setattr(Assets, "tokenizer", lambda _: pytest.fail("transformers was asked"))
    quick = quick_tokenizer(assets)
    assert isinstance(quick, QuickTokenizer)
    assert_alike(quick, whole)


def test_named_templates_and_transformers_own_additions():
    extras = "{% generation %}{{ strftime_now('%Y') }}{% endgeneration %}{% for x in 'ab' %}{% break %}{% endfor %}"
    refusal = "{% if messages[0].content == 'no' %}{{ raise_exception('Not so') }}{% endif %}"
    assets = with_state(assets_of(template={"default": refusal + extras + TEMPLATE, "tool_use": "T" + TEMPLATE}))
    quick = quick_tokenizer(assets)
    assert isinstance(quick, QuickTokenizer)
    assert_alike(quick, assets.tokenizer())
    with pytest.raises(QCompileError, match="Not so"):
        Prompter(quick).chat([user("no")])
    assert quick.get_vocab() == assets.tokenizer().get_vocab()  # which it leaves to transformers


def test_a_state_that_does_not_fit_is_made_again_once(monkeypatch, tmp_path):
    monkeypatch.setenv("QCOMPILE_CACHE", str(tmp_path))
    changed = assets_of(tokenizer_class="GPT2Tokenizer", add_prefix_space=True)
    loads, load = [], Assets.tokenizer
    whole, stale = changed.tokenizer(), tokenizer_state(assets_of())
    monkeypatch.setattr(Assets, "tokenizer", lambda assets: loads.append(assets) or load(assets))
    for state in (None, stale, b"[", b'{"key": 1}'):
        assert_alike(quick_tokenizer(replace(changed, tokenizer_state=state)), whole)
    assert len(loads) == 1


def test_a_class_with_code_of_its_own_is_left_to_transformers(monkeypatch):
    assets = assets_of(tokenizer_class="GPT2Tokenizer")
    monkeypatch.setattr(transformers.GPT2Tokenizer, "tokenize", lambda *_: [], raising=False)
    assert isinstance(quick_tokenizer(with_state(assets)), transformers.GPT2Tokenizer)
