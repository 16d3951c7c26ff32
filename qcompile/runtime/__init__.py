"""Running a program: building and launching kernels, the KV cache and the decode loop."""

from qcompile.system.openmp import end_threads_before_forks

end_threads_before_forks()
