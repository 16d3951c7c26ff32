"""Choose one model among the GGUF files of a folder or a repository, by their names alone."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from qcompile.errors import QCompileError

SUFFIX = ".gguf"
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_TYPE = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d(_[a-z0-9]+)*|B?FP?(16|32)|(MX|NV)FP4(_MOE)?)(?![a-z0-9])", re.I)


def is_gguf(name: str | Path) -> bool:
    return str(name).lower().endswith(SUFFIX)


def part_names(name: str) -> list[str]:
    """The names of all the parts of the split file that `name` belongs to. A whole file is its only part."""
    if not (match := _PART.fullmatch(name)):
        return [name]
    stem, _, count, suffix = match.groups()
    return [f"{stem}-{index + 1:05}-of-{count}{suffix}" for index in range(int(count))] or [name]


def models_among(names: Iterable[str]) -> dict[str, str]:
    """Map the name of each model to one of its files. Projectors and importance matrices are no models."""
    found = {}
    for name in sorted(filter(is_gguf, names), reverse=True):
        found[match[1] if (match := _PART.fullmatch(name)) else name[: -len(SUFFIX)]] = name
    # Some publishers end a model's name with "imatrix" too, but those names also have a type.
    return {
        stem: name
        for stem, name in sorted(found.items())
        if "mmproj" not in name.lower() and (_TYPE.search(stem) or "imatrix" not in stem.rpartition("/")[2].lower())
    }


def choose(names: Iterable[str], tag: str | None, place: str) -> list[str]:
    """The files of the model that `tag` names: by its type, such as "Q4_K_M", or by a file's name.

    Without a tag there must be only one model. Errors call the folder or repository `place`.
    """
    if not (models := models_among(names := list(names))):
        others = ", ".join(sorted(filter(is_gguf, names)))
        raise QCompileError(f"{place} holds no GGUF model" + (f", only {others:.300}." if others else "."))
    by_type = defaultdict(list)
    for stem, name in models.items():
        by_type[_type_in(stem)].append(name)
    wanted = (tag or "").upper()
    named = [name for stem, name in models.items() if wanted in _spellings(stem, name)]
    # "Q4_K_XL" also finds "UD-Q4_K_XL", unless a file has the plain type.
    found = (named or by_type.get(wanted) or by_type.get(f"UD-{wanted}", [])) if tag else list(models.values())
    if len(found) == 1:
        return part_names(found[0])
    choices = [
        kind if kind and len(files) == 1 else name
        for kind, files in by_type.items()
        for name in files
        if name in (found or files)
    ]
    problem = f"has {'several GGUF models' if found else 'no GGUF model'}" + (f" named {tag!r}" if tag else "")
    example = f"{place}:{choices[0]}"
    raise QCompileError(f"{place} {problem}. Name one of {', '.join(sorted(choices)):.2000}, as in {example!r}.")


def _type_in(stem: str) -> str | None:
    """The last type that a path names. In "model-f16.Q4_K_M" the first is that of the source."""
    return next((match[0].upper() for match in reversed(list(_TYPE.finditer(stem)))), None)


def _spellings(stem: str, name: str) -> set[str]:
    return {x.upper() for path in (stem, stem + SUFFIX, *part_names(name)) for x in (path, path.rpartition("/")[2])}


def names_in(folder: Path) -> list[str]:
    """The GGUF files in a folder and in the folders directly below it."""
    paths = [path for pattern in ("*", "*/*") for path in folder.glob(pattern) if is_gguf(path) and not path.is_dir()]
    return [name for path in paths if "/." not in "/" + (name := path.relative_to(folder).as_posix())]
