"""The passes that take gradient steps, to bring a quantized program's outputs nearer the original's."""
