"""Split a model that is not one graph into units: submodules that can be captured, and the weights outside them."""
