"""The model card of an export: its base model, licence, recipe and measured error, and then the source's own card."""

import os
import re
import string
from collections import Counter
from pathlib import PurePath
from typing import Any

from qcompile.formats.assets import CARD, Assets
from qcompile.formats.pretrained.source import Source, is_hub_id
from qcompile.report import OUTPUT_ERROR, Report
from qcompile.scheme import FLOAT_BITS

OWN_KEY = "qcompile"  # in a card's metadata, for the facts that the hub has no key for
SOURCE_HEADING = "## The source's model card"

# What a source's metadata says of its own weights, and would be false of the export's.
_NOT_INHERITED = ("base_model", "base_model_relation", "model-index", "library_name", "quantized_by", "new_version")
_FORMAT_TAGS = ("safetensors", "onnx", "openvino", "transformers.js", "gguf", "gptq", "awq", "compressed-tensors")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---[ \t]*\r?$", re.DOTALL | re.MULTILINE)


def parse_card(content: bytes) -> tuple[dict[str, Any], str]:
    """A card's metadata and its text. Metadata that is not valid counts as text."""
    import yaml

    if match := _FRONT_MATTER.match(text := content.decode("utf-8-sig", errors="replace")):
        try:
            # Aliases could make a few lines stand for any amount of data.
            has_aliases = any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(match[1], yaml.SafeLoader))
            if not has_aliases and isinstance(data := yaml.safe_load(match[1]) or {}, dict):
                return {str(key): x for key, x in data.items()}, text[match.end() :].lstrip("\r\n")
        except (yaml.YAMLError, ValueError, RecursionError):
            pass
    return {}, text


def card_bytes(metadata: dict[str, Any], text: str = "") -> bytes:
    from huggingface_hub import CardData, ModelCard

    card = ModelCard(f"---\n{{}}\n---\n{text}")
    card.data = CardData()
    vars(card.data).update(metadata)
    return card.content.encode(errors="replace")


def with_card(assets: Assets, report: Report, format: str) -> Assets:
    """Replace the source's card by that of its export to `format`."""
    theirs, their_text = parse_card(assets.files.get(CARD, b""))
    metadata = {key: x for key, x in theirs.items() if key not in _NOT_INHERITED}
    if isinstance(tags := metadata.get("tags"), list):
        # PEFT repeats the base in a tag, and that may be a local path.
        metadata["tags"] = [tag for tag in tags if tag not in _FORMAT_TAGS and not _text(tag).startswith("base_model:")]
    base, commit, shown = _base(assets, theirs)
    rows = {"Base model": shown, "Commit": commit and _plain(commit)}
    rows["Codes taken from"] = assets.checkpoint and _plain(assets.checkpoint)
    rows["Licence"] = _licence(theirs, assets)
    rows |= {"Format": _plain(format)} | {name: _plain(text) for name, text in _recipe(report).items()}
    measured = report.output_error
    error = measured and f"{'KL divergence' if measured.kind == 'kl' else 'relative error'} {measured.value:.3g}"
    why = next((skip.why.partition(". ")[0] for skip in report.skipped if skip.what == OUTPUT_ERROR), "")
    error = f"{error}, on {measured.on}" if measured else "not measured" + f": {why}" * (bool(why) and "/" not in why)
    rows["Error against the base model"] = _plain(error)

    name = PurePath(base or assets.source or "").name or _text(_own(theirs).get("name"))
    facts = {"name": name, "base_commit": commit, "format": format, "recipe": _recipe(report), "output_error": error}
    metadata |= {"base_model": base, "base_model_relation": "quantized"} if base else {}
    metadata[OWN_KEY] = {key: x for key, x in facts.items() if x}
    lines = [
        f"# {_plain(name) or 'A model'}, quantized",
        "",
        "qcompile wrote this export.",
        "",
        "| | |",
        "| --- | --- |",
    ]
    lines += [f"| {label} | {text} |" for label, text in rows.items() if text]
    if their_text.strip():
        lines += ["", SOURCE_HEADING, "", "What follows describes the model that this was made from.", "", their_text]
    return assets.updated({CARD: card_bytes(metadata, "\n" + "\n".join(lines) + "\n")})


def _base(assets: Assets, theirs: dict[str, Any]) -> tuple[str | None, str | None, str]:
    """The float model's hub id and commit where they are known, and the card's text for it."""
    named = theirs.get("base_model")
    parents = [x for x in (named if isinstance(named, list) else [named]) if is_hub_id(x) and not os.path.exists(x)]
    if assets.source is None:  # the card is a quantized checkpoint's, so its base is the float model
        base, commit = parents[0] if len(parents) == 1 else None, _text(_own(theirs).get("base_commit")) or None
    elif published := Source(assets.source, assets.commit).published():
        base, commit = published.name, published.commit
    else:
        derived = f", which derives from {', '.join(map(_link, parents))}" * bool(parents)
        return None, None, f"a local model named {_plain(PurePath(assets.source).name)}{derived}"
    return base, commit, _link(base) if base else "not known"


def _licence(theirs: dict[str, Any], assets: Assets) -> str:
    names = [_text(theirs.get(key)) for key in ("license", "license_name")]
    files = [name for name in assets.files if re.match("licen[sc]e|copying", name, re.IGNORECASE)]
    stated = ": ".join(filter(None, names)) or "not stated in the source's card"
    return _plain(stated + f". See {', '.join(files)}" * bool(files))


def _recipe(report: Report) -> dict[str, str]:
    layers = Counter((layer.scheme, layer.method) for layer in report.layers).most_common()
    weights = [f"{count} layer{'s' * (count != 1)} in {scheme} ({method})" for (scheme, method), count in layers]
    calibration = f"{report.calibration_tokens:,} tokens" if report.calibration_tokens else "none"
    rows = {
        "Weights": "; ".join(weights) or "float",
        "Calibration": f"{report.made_up_tokens:,} made-up tokens" if report.made_up_tokens else calibration,
        "Rotations": ", ".join(name for name, count in report.rotations.items() if count),
        "Scaling": f"{report.scaled_spaces} channel spaces" * bool(report.scaled_spaces),
        "Learned": ", ".join(choice.step for choice in report.learned if choice.taken),
        "KV cache": f"{report.kv_bits} bits" * (report.kv_bits < FLOAT_BITS),
    }
    is_theirs = bool(layers) and all(method.startswith("from ") for (_, method), _ in layers)  # so the rest is unknown
    return {name: text for name, text in rows.items() if text and (name == "Weights" or not is_theirs)}


def _own(metadata: dict[str, Any]) -> dict[str, Any]:
    return own if isinstance(own := metadata.get(OWN_KEY), dict) else {}


def _text(value: object) -> str:
    return value if isinstance(value, str) else ", ".join(map(_text, value)) if isinstance(value, list) else ""


def _link(hub_id: str) -> str:
    return f"[{_plain(hub_id)}](https://huggingface.co/{hub_id})"


def _plain(text: str) -> str:
    """Put any text on one line of Markdown, where it is no markup and no HTML. An underscore within a word is none."""
    signs = re.escape("".join(set(string.punctuation) - set("_.,;:/()-+=%'\"@?")))
    return re.sub(rf"[{signs}]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
