"""Read a float checkpoint of transformers, and the files beside it, without loading its weights."""
