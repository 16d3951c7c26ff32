"""Check a captured graph against its model. A trace shows only one call, so the proof tries calls of other kinds.

Each trial has one of four outcomes:

- The model fails, so there is nothing to compare with.
- The two agree, perhaps once a default has been found for an argument that was left out.
- They disagree on a kind of call that the signature can detect. It then refuses that kind, which is a *gap*, and
  `compile` keeps the model's own code to serve it.
- They disagree otherwise. That is a `CaptureError`, and the whole model runs its own code.
"""
