"""Running a program: building and launching kernels, the KV cache and the decode loop."""

from qcompile.runtime.openmp import end_threads_before_forks

end_threads_before_forks()
