"""The kernel spec, and the two generators that turn a spec into source."""
