"""The graph: capture, the ops with their plain-torch meaning, the packed weight and the verifier."""
