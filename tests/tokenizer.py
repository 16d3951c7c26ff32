"""A tokenizer for the models in `models`: one token for each printable ASCII character."""

from models import VOCABULARY
from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers, processors
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast

_SPECIAL = ["<pad>", "<s>", "</s>", "<unk>"]
_TOKENS = [*_SPECIAL, "\n", "\t", *map(chr, range(32, 127))]
assert len(_TOKENS) == VOCABULARY

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role not in ('system', 'user', 'assistant') %}{{ raise_exception('unknown role') }}{% endif %}"
    "[{{ message.role }}]{{ message.content }}\n{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)


def tiny_tokenizer(chat=True):
    """It starts a text with `<s>`."""
    core = Tokenizer(WordLevel({token: index for index, token in enumerate(_TOKENS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.decoder = decoders.Fuse()
    names = dict(zip(("pad_token", "bos_token", "eos_token", "unk_token"), _SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE if chat else None, **names)


def ids_of(text):
    """What the tokenizer must give for `text`, with no special token."""
    return [_TOKENS.index(character) if character in _TOKENS else 3 for character in text]
