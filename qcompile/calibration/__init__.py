"""Calibration: read the data, run the graph over it, and gather statistics of each layer's inputs."""
