"""Small tokenizers of the common kinds, and chat templates in the common forms."""

from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

KINDS = ("bytes", "metaspace", "prepend", "unigram")
SPECIAL = ("<unk>", "<s>", "</s>", "<|start|>", "<|end|>", "[CALLS]")
TAGS = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_CORPUS = ['the user and the assistant say hello to the weather in Paris. {"name": "city"}  </b> <|x|> café'] * 2


@cache
def _core(kind):
    if kind == "bytes":
        core = Tokenizer(models.BPE())
        core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
        trainer = trainers.BpeTrainer(initial_alphabet=pre_tokenizers.ByteLevel.alphabet(), show_progress=False)
        core.train_from_iterator(_CORPUS, trainer)
        return core.to_str()
    single = ["\n", "▁", *map(chr, range(33, 127))]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "h"), ("<", "/"), ("s", ">"), ("▁", "<")]
    pieces = [*SPECIAL[:3], *(f"<0x{byte:02X}>" for byte in range(256)), *single, *map("".join, merges)]
    if kind == "unigram":  # as in T5, the special tokens are also its best pieces
        core = Tokenizer(models.Unigram([(x, -5.0 * (x not in SPECIAL)) for x in pieces if "0x" not in x], 0))
        core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
        return core.to_str()
    core = Tokenizer(models.BPE({x: i for i, x in enumerate(pieces)}, merges, unk_token="<unk>", byte_fallback=True))
    if kind == "metaspace":
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        core.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    core.decoder = decoders.Sequence(list(steps))
    return core.to_str()


def chat_tokenizer(template, kind="bytes", special=SPECIAL, **settings):
    """It starts a text with `<s>`. `<|start|>` takes the space after it, and `<|end|>` the space before."""
    core = Tokenizer.from_str(_core(kind))
    strips = {"<|start|>": {"rstrip": True}, "<|end|>": {"lstrip": True}}
    core.add_special_tokens([AddedToken(x, normalized=False, **strips.get(x, {})) for x in special])
    core.add_tokens([AddedToken(x, normalized=False) for x in TAGS])
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))])
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, bos_token="<s>", **settings)


def template(calls="", reasoning="", reply=""):
    """A template with these parts for an assistant's calls, for its reasoning, and for the start of a reply."""
    tools = "{% if tools %}<|start|>tools\n{{ tools | tojson }}<|end|>{% endif %}" if calls else ""
    return (
        "{{ bos_token }}" + tools + "{% for m in messages %}<|start|> {{ m.role }}{{ m.name }}{{ '\n' }}"
        "{% if m.reasoning_content %}" + reasoning + "{% endif %}"
        "{% if m.content is string %}{{ m.content }}"
        "{% else %}{% for x in m.content %}{{ x.text }}{% endfor %}{% endif %}"
        "{% if m.tool_calls %}{% set calls = m.tool_calls | map(attribute='function') | list %}" + calls + "{% endif %}"
        " <|end|>{{ '\n' }}{% endfor %}{% if add_generation_prompt %}<|start|> assistant{{ '\n' }}"
        + reply
        + "{% endif %}"
    )


_OBJECT = '{"name": "{{ c.name }}", "arguments": {{ c.arguments | tojson }}'
CALLS = {
    "tagged": "{% for c in calls %}{{ '\n' * loop.index0 }}<tool_call>\n" + _OBJECT + "}\n</tool_call>{% endfor %}",
    "list": "[CALLS] [{% for c in calls %}{{ ', ' * loop.index0 }}" + _OBJECT + "}{% endfor %}]",
    "list with ids": "[CALLS][{% for c in calls %}{{ ', ' * loop.index0 }}"
    + _OBJECT
    + ', "id": "{{ m.tool_calls[loop.index0].id }}"}{% endfor %}]',
    "bare": "{% if calls[1:] %}{{ raise_exception('one call') }}{% endif %}"
    '{"name": "{{ calls[0].name }}", "parameters": {{ calls[0].arguments | tojson }}}',
    "name outside": "<calls>{% for c in calls %}<call>function<sep>{{ c.name }}\n```json\n{{ c.arguments | tojson }}"
    "\n```</call>{% endfor %}</calls>",
    "name and arguments": "{% for c in calls %}[CALLS]{{ c.name }}[ARGS]{{ c.arguments | tojson }}{% endfor %}",
    "parameters": "{% for c in calls %}{{ '\n' * loop.index0 }}<tool_call>\n<function={{ c.name }}>\n"
    "{% for k, v in c.arguments | items %}<parameter={{ k }}>\n{{ v if v is string else v | tojson }}\n</parameter>\n"
    "{% endfor %}</function>\n</tool_call>{% endfor %}",
    "keys and values": "{% for c in calls %}<tool_call>{{ c.name }}\n{% for k, v in c.arguments | items %}"
    "<key>{{ k }}</key>\n<value>{{ v if v is string else v | tojson }}</value>\n{% endfor %}</tool_call>{% endfor %}",
}
THINK = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
PLAIN, FULL = template(), template(CALLS["tagged"], THINK)

WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "days": {"type": "integer", "minimum": 0, "maximum": 9},
    },
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": WEATHER}},
    {"type": "function", "function": {"name": "time"}},
]


def user(content):
    return {"role": "user", "content": content}


def call(name, arguments):
    return {"id": "abcdefghi", "type": "function", "function": {"name": name, "arguments": arguments}}
