"""Quantize a model that keeps its own code, one unit at a time."""
