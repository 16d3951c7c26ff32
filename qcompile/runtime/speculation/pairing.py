"""Whether one model can draft for another."""

from weakref import WeakKeyDictionary, WeakSet

from qcompile.errors import QCompileError
from qcompile.formats.assets import TOKENIZER, Assets
from qcompile.runtime.decoder import Decoder

_REMEDY = "An assistant must share the model's tokenizer, as a smaller model of the same family does."
_CHECKED: WeakKeyDictionary[Decoder, WeakSet[Decoder]] = WeakKeyDictionary()  # tokenizers are slow to load


def check_assistant(model: Decoder, assets: Assets, assistant: Decoder, its_assets: Assets) -> None:
    """Refuse an assistant on another device, or one whose token ids mean something else.

    The two tables may be padded to different sizes, and added tokens may differ, as a chat model's do from its base's.
    """
    if assistant.device != model.device:
        raise QCompileError(f"The assistant is on {assistant.device}, and the model on {model.device}. Move it.")
    if assistant not in (checked := _CHECKED.setdefault(model, WeakSet())):
        _check_tokens(model, assets, assistant, its_assets)
        checked.add(assistant)


def _check_tokens(model: Decoder, assets: Assets, assistant: Decoder, its_assets: Assets) -> None:
    if TOKENIZER in assets.files and assets.files[TOKENIZER] == its_assets.files.get(TOKENIZER):
        return  # which does not wait for transformers
    own, other = assets.tokenizer(), its_assets.tokenizer()
    if own is None or other is None:
        if (size := assistant.limits.vocabulary) != model.limits.vocabulary:
            raise QCompileError(
                f"The assistant has {size} tokens and the model {model.limits.vocabulary}, and one of them has no "
                f"tokenizer to show that the rest is padding. {_REMEDY}"
            )
        return
    added = {*own.get_added_vocab().values(), *other.get_added_vocab().values()}
    pieces, its_pieces = ({id: x for x, id in each.get_vocab().items() if id not in added} for each in (own, other))
    if pieces != its_pieces:
        id = min(id for id in pieces.keys() | its_pieces.keys() if pieces.get(id) != its_pieces.get(id))
        raise QCompileError(
            f"The assistant has another tokenizer: its token {id} is {its_pieces.get(id)!r:.40}, and the model's is "
            f"{pieces.get(id)!r:.40}. {_REMEDY}"
        )
