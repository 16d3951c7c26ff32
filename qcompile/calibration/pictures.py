"""The pictures of a record or a chat, read from memory or from this machine's files. No URL is fetched."""

import base64
import io
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from os.path import expanduser, isfile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from torch import Tensor

from qcompile.calibration.chats import Chat, Message, text_part
from qcompile.errors import QCompileError

PICTURE_FIELDS = ("image", "images", "img")
_SOURCES = ("image", "image_url", "url", "path", "base64", "video", "audio")  # where a part may hold its content
_MARK = re.compile(r"\n?<image>\n?")  # where a picture goes in LLaVA's and ShareGPT's text


def is_picture(value: object) -> bool:
    return "PIL.Image" in sys.modules and isinstance(value, sys.modules["PIL.Image"].Image)


def pictures_of(record: Mapping[str, Any]) -> list[Any]:
    """A record's pictures, not yet read."""
    values = [record[name] for name in PICTURE_FIELDS if name in record]
    listed = [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]
    return [x for x in listed if x is not None and not (isinstance(x, str) and not x.strip())]


def read_picture(source: Any, folder: Path) -> Any:
    """Load a picture from a PIL image, an array, a file's bytes, a path, a data URL, or a dict that holds one."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path") or source.get("url")
    if isinstance(source, Tensor | np.ndarray):
        return source
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise QCompileError("reading a picture needs Pillow: pip install pillow.") from error
    if not (is_picture(source) or isinstance(source, str | bytes | PathLike)):
        raise QCompileError(f"{source!r:.60} is not a picture. Give a PIL image, a file's path or a data URL.")
    try:
        if is_picture(source):
            return ImageOps.exif_transpose(source).convert("RGB")
        if isinstance(source, str) and source.startswith("data:"):
            file: Any = io.BytesIO(base64.b64decode(source.partition(",")[2]))
        else:
            file = io.BytesIO(source) if isinstance(source, bytes) else local_path(str(source), folder)
        with Image.open(file) as picture:
            return ImageOps.exif_transpose(picture).convert("RGB")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise QCompileError(f"the picture {source!r:.60} cannot be read: {error}.") from error


def local_path(name: str, folder: Path) -> str:
    if name.startswith("file://"):
        name = unquote(name.removeprefix("file://"))
    elif re.match(r"\w+://", name):
        raise QCompileError(f"{name!r:.80} is a URL, and qcompile fetches none. Download it, and give its path.")
    for path in (folder / expanduser(name), Path(name)):
        if isfile(path):
            return str(path.absolute())
    raise QCompileError(f"there is no file {name!r:.80} in {folder.absolute()}. Give its whole path.")


def with_pictures(chat: Chat, pictures: Sequence[Any], folder: Path) -> Chat:
    """Load the chat's pictures. `pictures` fill the places that it marks, or else open the user's first message."""
    messages = [
        message | {"content": _split_at_marks(message.get("content"), bool(pictures))} for message in chat.messages
    ]
    places = [x for message in messages for x in message["content"] if x["type"] == "image" and not _source(x)]
    if pictures and not places:
        places = [{"type": "image"} for _ in pictures]
        next((x for x in messages if x["role"] == "user"), messages[0])["content"][:0] = places
    if len(places) != len(pictures):
        raise QCompileError(f"the chat has places for {len(places)} pictures, and 'images' holds {len(pictures)}.")
    for place, picture in zip(places, pictures, strict=True):
        place["image"] = picture
    for given, message in zip(chat.messages, messages, strict=True):
        if all(part["type"] == "text" for part in message["content"]):
            message.clear()
            message.update(given)
        else:
            message["content"] = [_read_part(part, folder) for part in message["content"]]
    return replace(chat, messages=messages)


def _split_at_marks(content: str | list[Message] | None, has_marks: bool) -> list[Message]:
    parts: list[Message] = []
    for part in [text_part(content)] if isinstance(content, str) else content or ():
        if part["type"] != "text" or not has_marks:
            parts.append(dict(part))
            continue
        for index, text in enumerate(_MARK.split(part["text"])):
            parts += [{"type": "image"}] * bool(index) + [text_part(text)] * bool(text)
    return parts


def _source(part: Message) -> str | None:
    return next((key for key in _SOURCES if key in part), None)


def _read_part(part: Message, folder: Path) -> Message:
    """Load a part's picture or check its local path, so that the processor gets no name that it could fetch."""
    if (kind := part["type"]) == "text":
        return part
    if kind not in ("image", "image_url", "video", "audio") or not (key := _source(part)):
        raise QCompileError(f"a message's part must hold a text, an image, a video or audio, not {part!r:.60}.")
    source = f"data:,{part[key].rpartition(',')[2]}" if key == "base64" else part[key]
    if kind in ("image", "image_url"):
        return {"type": "image", "image": read_picture(source, folder)}
    if isinstance(source, str | PathLike):
        return {"type": kind, kind: local_path(str(source), folder)}
    if kind == "video" and isinstance(source, list | tuple):
        return {"type": kind, kind: [read_picture(frame, folder) for frame in source]}
    if not isinstance(source, Tensor | np.ndarray):
        raise QCompileError(f"{source!r:.60} is not {kind}. Give an array, or a file's path.")
    return {"type": kind, kind: source}
