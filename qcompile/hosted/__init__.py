"""Models that keep their own code, and run it on quantized layers.

That serves code that `torch.export` cannot trace, and models whose generation has a state that no graph shows.
`split` finds the modules that can be captured and the weights outside them, `calibration` quantizes each as the code
comes to it, and `model` runs a copy of the code, in which `weights` stand for the parameters.
"""
