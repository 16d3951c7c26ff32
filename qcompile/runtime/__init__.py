"""Running a program: building and launching kernels, the KV cache and the decode loop."""
