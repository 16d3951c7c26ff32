"""Generate C++ from a kernel spec. `native/` holds the headers that a kernel includes, and the library."""

from pathlib import Path

NATIVE = Path(__file__).with_name("native")
"""The include path of every source."""
