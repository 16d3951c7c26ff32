"""From a kernel spec to C++. `native/` holds the headers that a kernel includes, and the library that runs it."""
