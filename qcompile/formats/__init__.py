"""Checkpoint formats, with each reader beside its writer."""
