"""qcompile: a quantizing compiler for PyTorch."""
