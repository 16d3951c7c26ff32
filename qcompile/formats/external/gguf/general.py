"""A model card's facts as GGUF's `general.*` keys, and back."""

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PureWindowsPath
from typing import Any

import gguf

from qcompile.formats.assets import CARD, Assets
from qcompile.formats.card import OWN_KEY, card_bytes, parse_card
from qcompile.formats.external.gguf.tokenizer import STRIPPING_NAMES
from qcompile.formats.external.gguf.vocabulary import Vocabulary
from qcompile.formats.pretrained.source import is_hub_id

_HUB = "https://huggingface.co/"
_TEXTS = {"license": "general.license", "license_name": "general.license.name", "license_link": "general.license.link"}
_LISTS = {"language": "general.languages", "tags": "general.tags"}
_BASE, _COMMIT = "general.base_model.0.repo_url", "general.base_model.0.version"


def add_general(writer: gguf.GGUFWriter, assets: Assets, vocabulary: Vocabulary | None, default_name: str) -> None:
    """Write the name, and the facts of the export's card."""
    card = parse_card(assets.files.get(CARD, b""))[0]
    own = card.get(OWN_KEY, {})
    # llama.cpp goes by the name to strip spaces, and then fails on a vocabulary that lacks Phi-3's tokens.
    name = re.sub("|".join(STRIPPING_NAMES), "Phi 3", own.get("name") or default_name, flags=re.IGNORECASE)
    writer.add_name(name + f" ({STRIPPING_NAMES[-1]})" * bool(vocabulary and vocabulary.strips_spaces))
    writer.add_quantized_by("qcompile")
    recipe = [f"{label}: {text}." for label, text in own.get("recipe", {}).items()]
    writer.add_description(" ".join([*recipe, f"Error against the base model: {own.get('output_error')}."]))
    for key, name in (_TEXTS | _LISTS).items():
        values = card[key] if isinstance(card.get(key), list) else [card.get(key)]
        if texts := [x for x in values if isinstance(x, str) and x]:
            writer.add_array(name, texts) if key in _LISTS else writer.add_string(name, ", ".join(texts))
    if base := card.get("base_model"):
        writer.add_base_model_count(1)
        writer.add_base_model_name(0, base.rpartition("/")[2])
        writer.add_string(_BASE, _HUB + base)
        writer.add_string(_COMMIT, own.get("base_commit", ""))


def with_general(assets: Assets, metadata: Mapping[str, Any]) -> Assets:
    """Give a model that was read from GGUF a card, so that an export of it keeps its licence, and its source."""
    card = {key: metadata[name] for key, name in (_TEXTS | _LISTS).items() if name in metadata}
    own_name = PureWindowsPath(str(metadata.get("general.name", ""))).name  # older converters put a whole path there
    assets = assets.updated({CARD: card_bytes(card | {OWN_KEY: {"name": own_name}})})
    base, commit = str(metadata.get(_BASE, "")).removeprefix(_HUB), str(metadata.get(_COMMIT))
    # llama.cpp's converter puts the parent of the float model there, and not that model itself.
    if metadata.get("general.quantized_by") != "qcompile" or not is_hub_id(base):
        return assets
    return replace(assets, source=base, commit=commit if re.fullmatch("[0-9a-f]{40}", commit) else None)
