"""The intermediate representation: programs, their ops, the encodings of weights, the verifier and the interpreter."""
