"""Speculative decoding: guess the next few tokens cheaply, and run them all in one step.

The caller still chooses each token in turn, from the logits that it would have had anyway. While its choice is the
guess, the next logits are already there. So a guess changes only how many steps a text takes.
"""
