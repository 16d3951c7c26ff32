"""A request's pictures. They come as data URLs, so that nothing is fetched and no path is opened."""

import base64
import io
import re
import struct
from pathlib import Path
from typing import Any

from qcompile.calibration.pictures import read_picture
from qcompile.errors import QCompileError, first_line

MAX_PICTURES = 16  # in one request
MAX_BYTES = 20 << 20  # of one picture's file
MAX_PIXELS = 64_000_000  # of a request's pictures together
MAX_ASPECT = 100  # of the long side to the short one, which a processor may enlarge
FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

_HEADER = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, struct.error)  # Pillow's errors for a damaged file


class PictureReader:
    """Opens the pictures of one request, and holds them to the limits."""

    def __init__(self) -> None:
        self._count = self._pixels = 0

    def open(self, url: Any) -> Any:
        """Read a picture's header only."""
        if not (isinstance(url, str) and (header := _HEADER.match(url))):
            raise QCompileError(
                "a picture must be a data URL, such as data:image/png;base64,... No other URL is fetched, and no path "
                "is opened."
            )
        self._count += 1
        if self._count > MAX_PICTURES:
            raise QCompileError(f"a request may have at most {MAX_PICTURES} pictures.")
        if (len(url) - header.end()) // 4 * 3 - 2 > MAX_BYTES:
            raise QCompileError(f"a picture's file may have at most {MAX_BYTES >> 20} MiB.")
        picture = _opened(url[header.end() :])
        self._pixels += picture.width * picture.height
        if self._pixels > MAX_PIXELS:
            raise _too_many_pixels()
        if max(picture.size) > MAX_ASPECT * min(picture.size):
            raise QCompileError(f"a picture may be at most {MAX_ASPECT} times as long as wide, unlike {picture.size}.")
        return picture

    @staticmethod
    def decode(picture: Any) -> Any:
        try:
            picture.load()
            return read_picture(picture, Path())
        except _DAMAGE as error:
            raise QCompileError(f"A picture is damaged: {first_line(error)}.") from error


def _opened(encoded: str) -> Any:
    try:
        from PIL import Image
    except ImportError as error:
        raise QCompileError("reading a picture needs Pillow: pip install pillow.") from error
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError as error:
        raise QCompileError(f"a picture's data is not base64: {error}.") from error
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError as error:
        raise _too_many_pixels() from error
    except _DAMAGE as error:
        raise QCompileError(f"a picture must be a file in one of the formats {', '.join(FORMATS)}.") from error


def _too_many_pixels() -> QCompileError:
    return QCompileError(f"a request's pictures may have at most {MAX_PIXELS:,} pixels in all. Make them smaller.")
