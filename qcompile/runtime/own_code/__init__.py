"""Run a copy of a model's own code, with kernels in place of its weights and graphs in place of some modules."""
