"""Read a size in bytes as users write it."""

import math
import re

from qcompile.errors import QCompileError

_POWERS = {"": 0, "K": 1, "M": 2, "G": 3, "T": 4}


def byte_count(argument: str, size: object) -> int:
    """A number of bytes, or a text such as "70MB" or "1.5 GiB". `argument` names it in the error."""
    count = size if isinstance(size, int | float) and not isinstance(size, bool) else 0
    pattern = r"([0-9]{1,15}(?:\.[0-9]{1,15})?) ?(?:([KMGT])(I?))?B?"
    if isinstance(size, str) and (found := re.fullmatch(pattern, size.strip().upper())):
        count = round(float(found[1]) * (1024 if found[3] else 1000) ** _POWERS[found[2] or ""], 3)
        count = count if found[2] or count >= 1000 else 0  # its unit was left out
    if not 1 <= count < math.inf:
        raise QCompileError(f"{argument} {size!r:.40} is not a size. Give bytes, or one such as 500MB, 4GB or 1.5GiB.")
    return int(count)
