"""Run an encoder-decoder's own `generate` on its graph.

`halves.py` cuts the graph at the encoder's result, `step.py` derives the decoder's step, and `serving.py` answers the
calls that `generate` makes. `serving.py` imports transformers, so it is imported only when it is needed.
"""
