"""Split a model that is not one graph into *units*, which are quantized one at a time.

A unit is a submodule that can be captured as a graph, called a *part*, or a single weight outside every part.
"""
