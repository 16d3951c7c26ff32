"""Generate Triton source from a kernel spec. Nothing here imports Triton."""
