"""The intermediate representation: programs, their ops, the encodings of weights, the verifier and the interpreter."""

from qcompile.ir import state  # noqa: F401  (which registers its ops)
