"""Quantization algorithms: tensors in, tensors out, with no knowledge of graphs or files."""
