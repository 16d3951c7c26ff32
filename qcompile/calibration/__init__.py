"""Calibration: the forms of data, running the graph over them, and the statistics that result."""
