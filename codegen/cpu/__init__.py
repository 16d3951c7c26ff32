"""Generate C++ from a kernel spec. `native/` holds the headers that a kernel includes, and the library."""
