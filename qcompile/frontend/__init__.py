"""Turn a model into programs: choose an example, capture it with `torch.export`, and prove the capture."""
