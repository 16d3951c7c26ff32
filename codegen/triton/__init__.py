"""Spec to Triton source. Nothing here imports Triton."""
